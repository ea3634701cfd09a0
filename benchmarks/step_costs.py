"""What `top_logprobs` and a LoRA adapter add to a decode step, on random Llama-3.1-8B weights.

python benchmarks/step_costs.py
"""

import gc
from typing import Any

import jax
from sparse import decode_step

import jaxllm

BATCH, CONTEXT = 64, 1024


def step_seconds(params: jaxllm.Params, **asked: Any) -> float:
    gc.collect()  # the engine before this one must have freed its pool
    engine = jaxllm.Engine(params, max_batch_size=BATCH, max_seq_len=2 * CONTEXT)
    decode_step(engine, BATCH, CONTEXT, **asked)  # it compiles
    return decode_step(engine, BATCH, CONTEXT, **asked)[0]


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    params = jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), jax.random.key(0))
    adapted = params.with_adapter(jaxllm.lora.init(params, jax.random.key(1), rank=16))
    plain = step_seconds(params)
    print(f"batch {BATCH}: a plain step {plain * 1e3:.2f} ms", flush=True)
    for name, seconds in (
        ("top_logprobs=5", step_seconds(params, top_logprobs=5)),
        ("an adapter of rank 16 on all matrices", step_seconds(adapted)),
    ):
        print(f"{name}: {seconds * 1e3:.2f} ms, {seconds / plain - 1:+.1%}")
