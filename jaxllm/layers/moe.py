"""A mixture of experts in place of the MLP. On a mesh, each device holds some of the experts."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

import pallas_kernels
from jaxllm.layers.blocks import MLP, Block, Hidden
from jaxllm.layers.linear import Matrix, normal
from pallas_kernels.gemm import Norm, matmul
from pallas_kernels.invariance import by_row


class MoE(Block):
    @nn.compact
    def __call__(self, x: Hidden, norm: Norm | None, residual: Hidden | None) -> Hidden:
        moe, normed = self.config.moe, norm(x) if norm else x
        assert moe is not None
        y = self.experts(normed, *self.route(normed))
        y = y if residual is None else residual + y
        if not moe.shared_intermediate_size:
            return y
        config = dataclasses.replace(self.config, intermediate_size=moe.shared_intermediate_size)
        shared = MLP(config, self.execution, name="shared")
        if not moe.shared_gate:
            return shared(x, norm, y)
        router = self.param("shared_router", normal, (1, config.hidden_size))
        gate = matmul(normed, router, backend=self.execution.backend, only_if_faster=True)
        return by_row(lambda y, own, z: y + jax.nn.sigmoid(z) * own, y, shared(x, norm, None), gate)

    def route(self, x: Hidden) -> tuple[Float32[Array, "tokens k"], Int[Array, "tokens k"]]:
        """Each token's weights and its experts, among those of all devices."""
        moe, hidden = self.config.moe, self.config.hidden_size
        assert moe is not None
        total, rows = moe.num_experts * self.config.num_shards, x.reshape(-1, hidden)

        def vector(name: str, present: bool) -> Hidden | None:
            return self.param(name, nn.initializers.zeros, (total,)) if present else None

        router, bias = (
            self.param("router", normal, (total, hidden)),
            vector("router_bias", moe.bias),
        )
        return pallas_kernels.route(
            matmul(
                rows,
                router,
                bias=bias,
                out_dtype=jnp.float32,
                backend=self.execution.backend,
                only_if_faster=True,
            ),
            moe.experts_per_token,
            scoring=moe.scoring,
            renormalize=moe.renormalize,
            bias=vector("selection_bias", moe.selection_bias),
            num_groups=moe.num_groups,
            top_groups=moe.top_groups,
        )

    def experts(
        self, x: Hidden, weights: Float32[Array, "tokens k"], chosen: Int[Array, "tokens k"]
    ) -> Hidden:
        config, moe, parallel = self.config, self.config.moe, self.execution.parallel
        assert moe is not None
        held, width, hidden = moe.num_experts, moe.intermediate_size, config.hidden_size
        gate_up, gate_up_bias = Matrix((held, 2, width, hidden), moe.bias, name="experts_gate_up")()
        down, down_bias = Matrix((held, hidden, width), moe.bias, name="experts_down")()
        y = pallas_kernels.fused_experts(
            x.reshape(-1, hidden),
            gate_up,
            down,
            weights * moe.scale,
            chosen - parallel.shard_index() * held,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=config.activation,
            swiglu_limit=moe.swiglu_limit,
            backend=self.execution.gradient_backend or self.execution.backend,
            fall_back=True,
        )
        return parallel.all_reduce(y).reshape(x.shape)
