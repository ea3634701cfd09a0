"""The experts' MLPs, as two grouped matmuls over tokens that are grouped by expert."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import checks
from pallas_kernels.backends import MOSAIC, Backend, Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.gemm.checks import check_weight
from pallas_kernels.gemm.fused import Activation
from pallas_kernels.gemm.weight import Weight
from pallas_kernels.invariance import batch_invariant, differentiated_as
from pallas_kernels.moe.gate import Gate
from pallas_kernels.moe.operands import Choices, Matrices
from pallas_kernels.moe.support import unsupported_reason
from pallas_kernels.moe.tiles import plan_tiles
from pallas_kernels.promotion import standard_promotion


@standard_promotion()
def fused_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    weights: Float[Array, "tokens k"],
    experts: Int[Array, "tokens k"],
    *,
    gate_up_bias: Float[Array, "experts 2 width"] | None = None,
    down_bias: Float[Array, "experts hidden"] | None = None,
    activation: Activation = "silu",
    swiglu_limit: float | None = None,
    backend: Backend = "auto",
    fall_back: bool = False,
) -> Float[Array, "tokens hidden"]:
    """For each token, the weighted sum of its experts' gated MLPs. It reads no other expert.

    It has a gradient. That of a quantised matrix is zero.

    Args:
        gate_up: `[experts, 2, width, hidden]`, plain or quantised. The gate's matrix is first.
        down: `[experts, hidden, width]`.
        experts: An index outside the weights adds nothing, so each device can hold some experts.
        swiglu_limit: Selects gpt-oss's gate, which clamps its inputs at this value.
        fall_back: Chooses as `"auto"` does where the named backend cannot serve the call.
    """
    _check(x, gate_up, down, weights, experts, gate_up_bias, down_bias)
    if activation not in get_args(Activation):
        raise ValueError(f"activation must be one of {get_args(Activation)}, not {activation!r}")
    limit = None if swiglu_limit is None else float(checks.factor("swiglu_limit", swiglu_limit))
    gate = Gate(activation, limit)
    reason = unsupported_reason(x.dtype, gate_up) or unsupported_reason(x.dtype, down)
    if (
        fall_back
        and not batch_invariant.value
        and backend != "xla"
        and (reason or backend == "triton")
    ):
        backend = "auto"
    run = implementation("moe.apply_experts", backend, Unsupported(reason), x)
    if not experts.size:
        return jnp.zeros_like(x)
    with jax.named_scope("experts"):
        held = (experts >= 0) & (experts < down.shape[0])
        fixed = batch_invariant.value and backend not in MOSAIC  # XLA's sums follow the height
        tiles = plan_tiles(jnp.where(held, experts, -1).astype(jnp.int32), down.shape[0], fixed)
        choices = Choices(weights, held, tiles)
        if len(x) > 1:  # XLA would work these out again for every value that it gathers
            choices = jax.lax.optimization_barrier(choices)
        matrices = Matrices(gate_up, gate_up_bias), Matrices(down, down_bias)
        run, operands = functools.partial(run, gate=gate), (jnp.asarray(x), *matrices, choices)
        return differentiated_as(run, run, *operands) if batch_invariant.value else run(*operands)


def _check(
    x: Array, gate_up: Weight, down: Weight, weights: Array, experts: Array, *biases: Array | None
) -> None:
    checks.check_rank("x", x, "tokens, hidden")
    checks.check_indices("experts", experts, "tokens, k")
    checks.check_shape("experts", experts, (len(x), experts.shape[1]), "a row for each token")
    checks.check_shape("weights", weights, experts.shape, "one for each chosen expert")
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check_weight(name, weight)
    count, width, hidden = down.shape[0], down.shape[-1], x.shape[1]
    if (gate_up.shape, down.shape) != ((count, 2, width, hidden), (count, hidden, width)):
        raise ValueError(
            f"gate_up must be [experts, 2, width, {hidden}] and down [experts, {hidden}, width], "
            f"not {gate_up.shape} and {down.shape}"
        )
    for name, bias, weight in zip(
        ("gate_up_bias", "down_bias"), biases, (gate_up, down), strict=True
    ):
        if bias is not None:
            checks.check_shape(name, bias, weight.shape[:-1], "one for each output")
