"""The gated delta net, which takes the place of attention in most layers of Qwen3.5."""

import flax.linen as nn

from jaxllm.layers.blocks import Block, Hidden
from jaxllm.layers.linear import Matrix, normal
from jaxllm.layers.recurrence import Recurrence
from pallas_kernels.gemm import Norm
from pallas_kernels.recurrent import DeltaNetWeights


class GatedDeltaNet(Block):
    """Each key head's rows are its query, its key, its value heads' values, and their gates."""

    @nn.compact
    def __call__(
        self, x: Hidden, norm: Norm | None, residual: Hidden | None, recur: Recurrence
    ) -> Hidden:
        config, sizes, tokens = self.config, self.config.delta_net, x.shape[:-1]
        assert sizes is not None
        heads, values = sizes.num_key_heads, sizes.group * sizes.value_head_dim
        mixed, init = 2 * sizes.key_head_dim + values, nn.initializers

        qkvz = self.linear("qkvz", heads, mixed + values)(x, norm).reshape(*tokens, heads, -1)
        kernel = self.param("conv_kernel", normal, (heads, mixed, 1, sizes.conv_size))
        net = DeltaNetWeights(
            norm=norm,
            conv_kernel=kernel[:, :, 0],
            ba=Matrix((heads, 2 * sizes.group, x.shape[-1]), name="ba").real(x.dtype, "float32"),
            a_log=self.param("a_log", normal, (sizes.num_value_heads,)),
            dt_bias=self.param("dt_bias", init.zeros, (sizes.num_value_heads,)),
            out_norm=Norm(
                self.param("gain", init.ones, (sizes.value_head_dim,)), config.rms_norm_eps
            ),
        )
        y = recur.delta_net(net, x, qkvz).reshape(*tokens, -1)
        return self.linear("state_out", config.hidden_size, row_parallel=True)(y, residual=residual)
