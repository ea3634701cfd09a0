"""The gated delta rule and the short convolution, against a loop over the tokens in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import StateSlots, recurrent
from pallas_kernels.gemm import Norm
from tests.kernels.conftest import MOSAIC
from tests.kernels.problems import TOLERANCE


def loop(xp, state, q, k, v, log_decay, beta):
    """One sequence's outputs, and its state before and after each token."""
    outs, states = [], [state]
    q, k = (x / xp.sqrt((x * x).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (xp.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    for t in range(len(q)):
        state = state * xp.exp(log_decay[t])[:, None, None]
        error = beta[t][:, None] * (v[t] - xp.einsum("hvd,hd->hv", state, k[t]))
        states.append(state := state + error[:, :, None] * k[t][:, None])
        outs.append(xp.einsum("hvd,hd->hv", state, q[t]) / q.shape[2] ** 0.5)
    return outs, states


def random_tokens(count, heads, d, value_d, dtype, alike=2.0):
    """Keys are alike and some heads hardly forget, which makes the chunks' systems hard."""
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, count, heads[0], d)) + alike * rng.standard_normal(d)
    v = rng.standard_normal((count, heads[1], value_d))
    log_decay = -rng.random((count, heads[1])) * np.geomspace(1e-3, 20, heads[1])
    gates = np.float32([log_decay, rng.random((count, heads[1])) ** 0.3])
    return [*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), *gates]


def assert_near(found, expected, dtype, roundings=3):
    error = np.linalg.norm(np.float64(found) - expected)
    assert error <= TOLERANCE[dtype] / 3 * roundings * np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "d", "value_d"), [("bfloat16", 64, 64), ("float16", 128, 128)])
def test_prompts_with_states_and_snapshots(backend, small, dtype, d, value_d):
    """One goes on, one is skipped, one starts anew, one has a single token and one has none.

    One snapshot is asked for beyond its sequence's end.
    """
    long, heads = (1, (1, 2)) if small else (29, (4, 8))
    starts = np.cumsum([3, 75 * long, 4, 66, 1, 0])
    tokens = random_tokens(starts[-1] + 2, heads, d, value_d, dtype)
    for x in tokens:
        x[:3] = x[starts[1] : starts[2]] = x[-2:] = np.nan
    states = np.random.default_rng(1).standard_normal((9, heads[1], value_d, d)).astype("f")
    states[3] = np.nan
    slots = StateSlots(
        *np.array([[2, 1, -1, 0, 8], [2, -1, 3, 4, 8], [5, -1, 6, -1, -1], [9, 0, 70, 0, 0]])
    )
    out, found = pallas_kernels.gated_delta_rule(
        *tokens, starts, states=states, slots=slots, backend=backend
    )
    expected, written = np.zeros(out.shape), np.float64(states)
    for start, stop, read, write, snapshot, length in zip(starts, starts[1:], *slots, strict=False):
        if write >= 0:
            state = states[read] * (read >= 0)
            outs, each = loop(np, np.float64(state), *(np.float64(x[start:stop]) for x in tokens))
            expected[start:stop], written[write] = np.reshape(outs, (-1, *out.shape[1:])), each[-1]
            written[snapshot] = each[: length + 1][-1] if snapshot >= 0 else written[snapshot]
    # Mosaic rounds the operands of the matmuls that solve a chunk: eight times on an output's way.
    assert_near(out, expected, dtype, 3 if backend == "xla" else 8)
    for slot in range(9):
        assert_near(found[slot], written[slot], dtype)
    np.testing.assert_array_equal(found[np.array([0, 1, 7, 8])], states[[0, 1, 7, 8]])


@pytest.mark.parametrize(("dtype", "d", "q_len"), [("bfloat16", 64, 2), ("float16", 128, 1)])
def test_decode(backend, small, dtype, d, q_len):
    heads = (1, 2) if small else (16, 32)
    tokens = [
        x.reshape(3, q_len, *x.shape[1:]) for x in random_tokens(3 * q_len, heads, d, d, dtype)
    ]
    states = np.random.default_rng(1).standard_normal((4, heads[1], d, d)).astype("f")
    states[0], slots = np.nan, StateSlots(np.array([3, -1, 1]), np.array([3, 0, -1]))
    out, found = pallas_kernels.gated_delta_decode(*tokens, states, slots, backend=backend)
    written = np.float64(states)
    for row, (read, write) in enumerate(zip(*slots[:2], strict=True)):
        outs, each = loop(
            np, np.float64(states[read] * (read >= 0)), *(np.float64(x[row]) for x in tokens)
        )
        assert_near(out[row], outs, dtype)
        written[write] = each[-1] if write >= 0 else written[write]
    np.testing.assert_allclose(found, written, atol=1e-4)


def random_net(heads, group, hidden, dtype):
    rng = np.random.default_rng(3)

    def drawn(*shape, scale=1.0):
        return (rng.standard_normal(shape) * scale).astype(jnp.dtype(dtype))

    return recurrent.DeltaNetWeights(
        norm=Norm(drawn(hidden, scale=0.3), 1e-3, 1.0),
        ba=drawn(heads, 2 * group, hidden, scale=2 / hidden**0.5),
        a_log=drawn(heads * group),
        dt_bias=drawn(heads * group, scale=3),
        conv_kernel=drawn(heads, (2 + group) * 128, 4, scale=0.5),
        out_norm=Norm(drawn(128), 1e-6),
    ), drawn


def silu(x):
    return x / (1 + np.exp(-x))


def normed(x, norm):
    unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
    return unit * (np.float64(norm.scale) + norm.offset)


def mixed_with(net, before, qkvz):
    """The convolution of a sequence after its SiLU, and all its inputs."""
    heads, width, size = net.conv_kernel.shape
    text = np.float64([*before.reshape(-1, heads, width), *qkvz[..., :width]])
    taps = np.moveaxis(np.float64(net.conv_kernel), 2, 0)
    return silu(np.array([(text[t : t + size] * taps).sum(0) for t in range(len(qkvz))])), text


@pytest.mark.parametrize("backend", MOSAIC, indirect=True)
def test_a_nets_convolution(backend, small):
    """Sequences begin on either side of where a thread block's run does."""
    heads, starts = 1 if small else 16, np.array([0, 6, 7, 7, 9, 17 if small else 301])
    net, drawn = random_net(heads, 2, 128, "bfloat16")
    qkvz, states = drawn(starts[-1] + 1, heads, 768), drawn(6, 3, heads * 512)
    qkvz[6], slots = np.nan, StateSlots(np.array([0, 1, 2, -1, 4]), np.array([0, -1, 2, 3, 5]))
    out, found = recurrent.delta_net_conv(net, qkvz, starts, jnp.asarray(states), slots, backend)
    for row in (0, 3, 4):
        read, own = slots.read[row], slice(*starts[row : row + 2])
        expected, text = mixed_with(net, states[read] * (read >= 0), qkvz[own])
        assert_near(out[own], expected.reshape(len(expected), -1), "bfloat16", 1)
        np.testing.assert_array_equal(np.float64(found[slots.write[row]]), text[-3:].reshape(3, -1))


@pytest.mark.parametrize("backend", MOSAIC, indirect=True)
@pytest.mark.parametrize(("dtype", "group", "more"), [("bfloat16", 3, 0), ("float16", 2, 9)])
def test_a_whole_net_decodes(backend, small, dtype, group, more):
    """One sequence goes on in another slot, one starts anew, and one is skipped."""
    (heads, hidden), batch = (1, 128) if small else (16, 5120), 3 + more
    net, drawn = random_net(heads, group, hidden, dtype)
    x, qkvz = drawn(batch, hidden, scale=0.1), drawn(batch, heads, (2 + 2 * group) * 128)
    last = drawn(batch + 1, 3, heads * (2 + group) * 128)
    states = np.float32(drawn(batch + 1, heads * group, 128, 128))
    last[0] = states[0] = np.nan
    rest = range(4, batch + 1)
    slots = StateSlots(np.array([3, -1, 1, *rest]), np.array([2, 0, -1, *rest]))
    out, found = recurrent.delta_net_decode(net, x, qkvz, (last, states), slots, backend)

    written = np.float64(last), np.float64(states)
    for row, (read, write) in enumerate(zip(*slots[:2], strict=True)):
        if write < 0:
            np.testing.assert_array_equal(out[row], 0)
            continue
        before, state = (np.float64(pool[read]) * (read >= 0) for pool in (last, states))
        mixed, text = mixed_with(net, before, qkvz[row, None])
        q, k, v = np.split(np.float64(mixed.astype(x.dtype)), [128, 256], axis=2)
        ba = np.float64(net.ba) @ normed(np.float64(x[row]), net.norm)
        b, a = (y.reshape(1, -1) for y in np.split(ba, 2, axis=1))
        log_decay = -np.exp(np.float64(net.a_log)) * np.logaddexp(0, a + np.float64(net.dt_bias))
        (y,), each = loop(np, state, q, k, v.reshape(1, -1, 128), log_decay, 1 / (1 + np.exp(-b)))
        z = np.float64(qkvz[row, :, -group * 128 :]).reshape(-1, 128)
        assert_near(out[row], normed(y, net.out_norm) * silu(z), dtype)
        written[0][write], written[1][write] = text[1:].reshape(3, -1), each[1]
    np.testing.assert_array_equal(np.float64(found[0]), written[0])
    for slot, expected in enumerate(written[1]):
        assert_near(found[1][slot], expected, dtype, 1)


@pytest.mark.slow
def test_packed_sequences_and_their_gradient():
    starts, tokens = [0, 9, 9, 10, 70], random_tokens(72, (2, 4), 8, 4, "float32")
    weights = np.random.default_rng(2).standard_normal(tokens[2].shape).astype("f")

    def written_out(*tokens):
        def one(state, token):
            outs, states = loop(jnp, state, *(x[None] for x in token))
            return states[1], outs[0]

        parts = ([x[a:b] for x in tokens] for a, b in itertools.pairwise(starts))
        outs = [jax.lax.scan(one, jnp.zeros((4, 4, 8)), own)[1] for own in parts]
        return jnp.concatenate([*outs, jnp.zeros((2, 4, 4))])

    def pulled(function, tokens):
        out, pull = jax.vjp(function, *tokens)
        return out, *pull(weights.astype(out.dtype))

    found = pulled(lambda *x: pallas_kernels.gated_delta_rule(*x, np.array(starts)), tokens)
    with jax.enable_x64():
        expected = jax.device_get(pulled(written_out, list(map(np.float64, tokens))))
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b, "float32")


@pytest.mark.parametrize("size", [2, 4])
def test_the_convolution(size):
    rng, starts = np.random.default_rng(0), np.array([1, 8, 9, 9, 11])
    x, kernel, states = (
        rng.standard_normal(s).astype("f") for s in ((12, 5), (size, 5), (7, size - 1, 5))
    )
    slots = StateSlots(*np.array([[0, 1, 2, -1], [0, 1, 3, -1], [4, -1, -1, 5], [2, 0, 0, 1]]))
    out, found = pallas_kernels.causal_conv(x, kernel, starts, states=states, slots=slots)
    plain, written = pallas_kernels.causal_conv(x, kernel, starts), np.vstack([states, states[:1]])
    for start, stop, read, write, snapshot, length in zip(starts, starts[1:], *slots, strict=False):
        for before, own in ((0 * states[0], plain), (states[read] * (read >= 0), out)):
            text = np.vstack([before, x[start:stop]])
            for t in range(stop - start):
                np.testing.assert_allclose(
                    own[start + t], (text[t : t + size] * kernel).sum(0), atol=1e-5
                )
        written[write], written[snapshot] = text[1 - size :], text[length : length + size - 1]
    np.testing.assert_array_equal(found, written[:-1])


def test_bad_arguments_are_named():
    (q, k, v, g, beta), starts = random_tokens(4, (2, 4), 8, 4, "float32"), np.array([0, 4])
    slots, states = StateSlots(np.array([0]), np.array([0])), np.zeros((1, 4, 4, 8), "f")
    for inputs, options, message in [
        ((q, k[:3], v, g, beta), {}, "k must have"),
        ((q, k, v[:, :3], g[:, :3], beta[:, :3]), {}, "whole number of value heads"),
        ((q, k, v, g, beta), {"states": states}, "go together"),
        ((q, k, v, g, beta), {"backend": "cuda"}, "backend must be one of"),
        ((q, k, v, g, beta), {"states": states.swapaxes(2, 3), "slots": slots}, "states must have"),
        (
            (q, k, v, g, beta),
            {"states": states, "slots": slots, "backend": "interpret"},
            "cannot run",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pallas_kernels.gated_delta_rule(*inputs, starts, **options)
