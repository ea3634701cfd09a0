"""A mixture of experts in place of the MLP. On a mesh, each device holds some of the experts."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

import pallas_kernels
from jaxllm.layers.blocks import MLP, Block, Hidden
from jaxllm.layers.linear import Matrix, normal
from pallas_kernels.gemm import Norm, matmul


class MoE(Block):
    @nn.compact
    def __call__(self, x: Hidden, norm: Norm | None, residual: Hidden | None) -> Hidden:
        config, moe, parallel = self.config, self.config.moe, self.execution.parallel
        assert moe is not None
        hidden, held = config.hidden_size, moe.num_experts
        total, rows = held * config.num_shards, (norm(x) if norm else x).reshape(-1, hidden)

        def vector(name: str, present: bool) -> Hidden | None:
            return self.param(name, nn.initializers.zeros, (total,)) if present else None

        router, bias = (
            self.param("router", normal, (total, hidden)),
            vector("router_bias", moe.bias),
        )
        weights, chosen = pallas_kernels.route(
            matmul(rows, router, bias=bias, out_dtype=jnp.float32, backend="xla"),
            moe.experts_per_token,
            scoring=moe.scoring,
            renormalize=moe.renormalize,
            bias=vector("selection_bias", moe.selection_bias),
            num_groups=moe.num_groups,
            top_groups=moe.top_groups,
        )
        width = moe.intermediate_size
        gate_up, gate_up_bias = Matrix((held, 2, width, hidden), moe.bias, name="experts_gate_up")()
        down, down_bias = Matrix((held, hidden, width), moe.bias, name="experts_down")()
        y = pallas_kernels.fused_experts(
            rows,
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
        y = parallel.all_reduce(y).reshape(x.shape)
        y = y if residual is None else residual + y
        if not moe.shared_intermediate_size:
            return y
        shared = dataclasses.replace(config, intermediate_size=moe.shared_intermediate_size)
        return MLP(shared, self.execution, name="shared")(x, norm, y)
