"""Times causal attention, forward and backward together, with Llama-3.1-8B's heads.

XLA_PYTHON_CLIENT_PREALLOCATE=false python benchmarks/attention_gradient.py [--flex]

It needs a Hopper GPU, and `--flex` needs torch, for FlexAttention.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from attention import CALLS, KV_HEADS, Q_HEADS, D, normal
from jaxtyping import Array

import pallas_kernels

LOGNORMAL = np.random.default_rng(0).lognormal(np.log(500), 0.9, 32).clip(16, 4096).astype(int)
BATCHES = {"8 x 2048": [2048] * 8, "1 x 8192": [8192], "lognormal": LOGNORMAL.tolist()}
DECAY = np.linspace(0.1, 1, Q_HEADS, dtype="float32")

type Run = Callable[[], list[Any]]  # gives the output, and the gradients of q, k and v


def inputs(tokens: int) -> list[Array]:
    """q, k, v and the output's gradient."""
    heads = Q_HEADS, KV_HEADS, KV_HEADS, Q_HEADS
    return [normal(seed, tokens, count, D) for seed, count in enumerate(heads)]


def differentiated(attend: Callable[..., Array], arrays: list[Array]) -> Run:
    @jax.jit
    def run(q: Array, k: Array, v: Array, d_out: Array) -> list[Array]:
        out, pull = jax.vjp(attend, q, k, v)
        return [out, *pull(d_out)]

    return lambda: run(*arrays)


def ours(lengths: list[int], **options: Any) -> Run:
    starts = jnp.asarray(np.cumsum([0, *lengths]))

    def attend(q: Array, k: Array, v: Array) -> Array:
        return pallas_kernels.ragged_attention(q, k, v, starts, starts, backend="mosaic", **options)

    return differentiated(attend, inputs(sum(lengths)))


def real_rows(lengths: list[int]) -> np.ndarray:
    return np.arange(-(-max(lengths) // 64) * 64) < np.array(lengths)[:, None]


def cudnn(lengths: list[int], told: bool = False) -> Run:
    """On padded rows. If it is `told` the lengths, it skips the padding."""
    real = real_rows(lengths)
    options: Any = {"is_causal": True, "implementation": "cudnn"}
    if told:
        options |= dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), jnp.array(lengths))
    arrays = inputs(sum(lengths))
    padded = [jnp.zeros((*real.shape, *x.shape[1:]), x.dtype).at[real].set(x) for x in arrays]
    return differentiated(lambda *qkv: jax.nn.dot_product_attention(*qkv, **options), padded)


def fading(xp: Any, decay: Any) -> Callable[..., Any]:
    return lambda score, head, query, key: score - decay[head] * xp.log(1.0 + abs(query - key))


def flex(lengths: list[int]) -> Run:
    import torch
    from torch.nn.attention import flex_attention

    batch, length = len(lengths), lengths[0]
    *qkv, d_out = (
        torch.from_dlpack(x).view(batch, length, -1, D).transpose(1, 2).contiguous()
        for x in inputs(sum(lengths))
    )
    mask = flex_attention.create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length)
    attend = torch.compile(flex_attention.flex_attention, dynamic=False)
    mod = fading(torch, torch.tensor(DECAY, device="cuda"))

    def score_mod(score: Any, row: Any, *where: Any) -> Any:
        return mod(score, *where)

    def run() -> list[Any]:
        out = attend(*(x.requires_grad_() for x in qkv), score_mod, mask, enable_gqa=True)
        return [x.detach().transpose(1, 2) for x in (out, *torch.autograd.grad(out, qkv, d_out))]

    return run


def on_host(array: Any) -> np.ndarray:
    return np.asarray(array.float().cpu() if hasattr(array, "cpu") else array, np.float32)


def seconds(run: Run) -> float:
    """For a call, among many that are queued without a pause."""
    start = time.perf_counter()
    for _ in range(CALLS):
        last = run()[-1]
    last.sum().item() if hasattr(last, "cpu") else last.block_until_ready()
    return (time.perf_counter() - start) / CALLS


def compare(title: str, lengths: list[int], mine: Run, peers: dict[str, Run]) -> None:
    for name, peer in peers.items():
        for found, expected in zip(map(on_host, mine()), map(on_host, peer()), strict=True):
            expected = expected[real_rows(lengths)]
            if not np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected):
                raise ArithmeticError(f"{title}: the results are not those of {name}")
        rounds = [(seconds(mine), seconds(peer)) for _ in range(5)]
        own, other = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(f"{title}: {own:.2f} ms; {name} {other:.2f}, ratio {other / own:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flex", action="store_true")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for title, lengths in BATCHES.items():
        peers, even = {"cuDNN": cudnn(lengths)}, min(lengths) == max(lengths)
        if not even:
            title += f", {real_rows(lengths).mean():.0%} full"
            peers["cuDNN with the lengths"] = cudnn(lengths, told=True)
        compare(title, lengths, ours(lengths), peers)
        if even and args.flex:
            mine = ours(lengths, score_mod=fading(jnp, jnp.asarray(DECAY)))
            compare(f"{title}, a score_mod", lengths, mine, {"FlexAttention": flex(lengths)})


if __name__ == "__main__":
    main()
