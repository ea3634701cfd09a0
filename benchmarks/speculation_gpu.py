"""What speculation adds to a step, on random Llama-3.1-8B weights and a Hopper GPU.

Random weights give no true acceptance rate, and neither figure depends on one.

python benchmarks/speculation_gpu.py
"""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from sparse import decode_step

import jaxllm
import pallas_kernels

CONTEXT, BATCH, NODES = 1024, 64, 11
PATH = [0, 2, 6, 10]  # the last branch of a (2, 2, 1) tree: all but its root must move


def step_seconds(params: jaxllm.Params, batch: int, draft: jaxllm.Drafter | None = None) -> float:
    engine = jaxllm.Engine(params, max_batch_size=batch, max_seq_len=2 * CONTEXT, draft=draft)
    return statistics.median(decode_step(engine, batch, CONTEXT)[0] for _ in range(3))


def rewind_seconds(config: jaxllm.Config) -> float:
    """On every layer's pools. One call rewinds at the start of each page in turn, so that the
    host's time is spread and no row comes from the GPU's cache."""
    width = CONTEXT // 64
    shape = (BATCH * width, config.num_key_value_heads, 64, config.head_dim)
    slots = jnp.broadcast_to(jnp.arange(64, dtype=jnp.bfloat16)[:, None], shape)
    pools = [[slots + 0 for _ in range(config.num_hidden_layers)] for _ in "kv"]
    table = jnp.array(np.random.default_rng(0).permutation(BATCH * width).reshape(BATCH, width))
    accepted = jnp.arange(BATCH + 1) * len(PATH), jnp.array(PATH * BATCH)

    @jax.jit(donate_argnums=(0, 1))
    def rewinds(k: list[Array], v: list[Array], lens: Array) -> tuple[list[Array], list[Array]]:
        def rewind(page: Array, both: tuple[list[Array], list[Array]]) -> Any:
            return pallas_kernels.rewind(*both, table, lens + page * 64, *accepted, NODES)[:2]

        return jax.lax.fori_loop(0, width, rewind, (k, v))

    times, lens = [], jnp.full(BATCH, NODES)
    for call in range(10):
        start = time.perf_counter()
        pools = jax.block_until_ready(rewinds(*pools, lens))
        times.append((time.perf_counter() - start) / width)
        if not call and not (pools[1][-1][:, :, : len(PATH)] == jnp.array(PATH)[:, None]).all():
            raise AssertionError("the accepted rows are not in place")
    return statistics.median(times)


def compare(params: jaxllm.Params) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    plain, drafting = step_seconds(params, 1), step_seconds(params, 1, jaxllm.NGram(num_drafts=4))
    print(
        f"batch 1: a plain step {plain * 1e3:.2f} ms, 4 n-gram drafts {drafting * 1e3:.2f} ms, "
        f"ratio {drafting / plain:.3f}"
    )
    plain, rewind = step_seconds(params, BATCH), rewind_seconds(params.config)
    print(
        f"batch {BATCH}: a plain step {plain * 1e3:.2f} ms, the rewind {rewind * 1e6:.0f} us, "
        f"{rewind / plain:.2%} of it"
    )


if __name__ == "__main__":
    compare(jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), jax.random.key(0)))
