"""Times ragged and latent attention, windows and the Triton backend. Needs a Hopper GPU.

python benchmarks/library.py
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from attention import KV_HEADS, Q_HEADS, D, cache, normal, reference, seconds, unpaged

import pallas_kernels
from jaxllm.evaluation import ceilings

PAGE_SIZE = 64


class Case(NamedTuple):
    """`expected` are some `rows` of the result, and `work` the bytes or operations of a call."""

    run: Callable[..., Any]
    args: tuple[Any, ...]
    rows: np.ndarray
    expected: np.ndarray
    work: float
    unit: str


def op(name: str, backend: str = "mosaic", **options: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(getattr(pallas_kernels, name), backend=backend, **options))


def decodes(batch: int = 64, length: int = 4096, long: int = 32768) -> dict[str, Case]:
    q, (k, v, table, lens) = normal(0, batch, 1, Q_HEADS, D), cache(batch, length, PAGE_SIZE)
    expected = reference(q[-1], k, v, table, np.array([length - 1]))
    plain = Case(
        op("paged_decode"), (q, k, v, table, lens), np.array([-1]), expected, 2 * k.nbytes, "TB/s"
    )
    # The window reads the same pages, at the end of a longer table.
    wide = jnp.pad(table, ((0, 0), ((long - length) // PAGE_SIZE, 0)))
    windowed = plain._replace(
        run=op("paged_decode", window_left=length - 1), args=(q, k, v, wide, lens + long - length)
    )
    return {
        f"decode, {batch} x {length}": plain,
        f"decode, {batch} x {long}, a window of {length}": windowed,
        f"Triton decode, {batch} x {length}": plain._replace(run=op("paged_decode", "triton")),
    }


def prefills(length: int = 8192) -> dict[str, Case]:
    q, (k, v, table, lens) = normal(0, length, Q_HEADS, D), cache(1, length, PAGE_SIZE)
    starts, slots = jnp.array([0, length]), np.linspace(0, length - 1, 12, dtype=int)
    whole = (q[None], unpaged(k, table), unpaged(v, table))
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    runs: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "ragged_attention": (op("ragged_attention"), (*(x[0] for x in whole), starts, starts)),
        "cuDNN": (jax.jit(cudnn), whole),
        "Triton prefill": (op("paged_prefill", "triton"), (q, k, v, table, lens, starts)),
    }
    common: Any = (
        slots,
        reference(q[slots], k, v, table, slots),
        2 * length**2 * Q_HEADS * D,
        "TFLOP/s",
    )
    return {f"{name}, 1 x {length}": Case(*run, *common) for name, run in runs.items()}


def latent(heads: int, batch: int = 128, length: int = 4096) -> dict[str, Case]:
    q, pool = (
        normal(0, batch, 1, heads, 576),
        normal(1, batch * length // PAGE_SIZE, PAGE_SIZE, 576),
    )
    table = jnp.asarray(np.random.default_rng(0).permutation(len(pool)).reshape(batch, -1))
    keys = np.asarray(pool[table[-1]], np.float32).reshape(length, 576)
    weights = jax.nn.softmax(np.asarray(q[-1], np.float32) @ keys.T * 192**-0.5)
    args, expected = (q, pool, table, jnp.full(batch, length)), np.asarray(weights) @ keys[:, :512]
    case = Case(
        op("mla_decode", scale=192**-0.5), args, np.array([-1]), expected, pool.nbytes, "TB/s"
    )
    return {f"mla_decode, {heads} heads, {batch} x {length}": case}


def cases() -> dict[str, Case]:
    return decodes() | prefills() | latent(16) | latent(128)


def report(found: dict[str, Case]) -> None:
    tops = {
        "TB/s": ceilings.read_bytes_per_second(),
        "TFLOP/s": ceilings.flops_per_second(jnp.bfloat16),
    }
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {Q_HEADS} and {KV_HEADS} heads")
    for name, case in found.items():
        time = seconds(*case[:4])
        rate = case.work / time
        print(
            f"{name}: {time * 1e6:.0f} us, {rate / 1e12:.3g} {case.unit}, "
            f"{rate / tops[case.unit]:.0%} of the ceiling",
            flush=True,
        )


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs a Hopper GPU.")
    report(cases())
