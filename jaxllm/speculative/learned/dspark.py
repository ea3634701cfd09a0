"""DSpark: DFlash, with a bias from each draft on the one that follows it."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm import arguments
from jaxllm.speculative.learned.base import Choose, Logits, static
from jaxllm.speculative.learned.dflash import DFlash
from jaxllm.speculative.learned.network import Network
from jaxllm.speculative.learned.past import Past
from pallas_kernels.gemm import matmul


class DSpark(DFlash):
    """The bias is a matrix over pairs of tokens, of rank `markov_rank`. 0 turns it off."""

    KIND = "dspark"

    sample_from_anchor: bool = static(default=True)
    markov_rank: int = static(default=256)

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        rank = arguments.integer("markov_rank", self.markov_rank, least=0)
        markov = {"markov_w1": (self.config.vocab_size, rank), "markov_w2": (self.vocab_size, rank)}
        return super().own_shapes() | (markov if rank else {})

    def predict(
        self, net: Network, past: Past, anchors: Int[Array, " anchors"], count: int, choose: Choose
    ) -> tuple[Logits, Int[Array, "anchors drafts"]]:
        if not self.markov_rank:
            return super().predict(net, past, anchors, count, choose)
        block, logits, tokens = self.block_logits(net, past, anchors, count), [], [anchors[:, None]]
        for index in range(count):
            previous = net.weights["markov_w1"][tokens[-1]]
            bias = matmul(previous, net.weights["markov_w2"], out_dtype="float32", backend="xla")
            logits.append(net.in_target_vocabulary(block[:, index, None] + bias))
            tokens.append(choose(logits[-1], index))
        return jnp.concatenate(logits, axis=1), jnp.concatenate(tokens[1:], axis=1)
