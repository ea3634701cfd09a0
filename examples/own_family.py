"""Adds a family from outside the package: Arcee's, a Llama whose MLP is a squared ReLU."""

import argparse
import tempfile

import flax.linen as nn
import jax

import jaxllm
from pallas_kernels import Norm


@jaxllm.register
class SquaredReLU(jaxllm.Block):
    @nn.compact
    def __call__(self, x: jax.Array, norm: Norm | None, residual: jax.Array | None) -> jax.Array:
        up = self.linear("up", self.config.intermediate_size)
        down = self.linear("down", self.config.hidden_size, row_parallel=True)
        return down(jax.nn.relu(up(x, norm)) ** 2, residual=residual)


LAYERS = [jaxllm.LayerSpec(mlp=SquaredReLU)]
jaxllm.register(
    jaxllm.Family(
        model_type="arcee",
        architecture="ArceeForCausalLM",
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        read=lambda values: {"layers": LAYERS},
        modules={"mlp.up": "mlp.up_proj", "mlp.down": "mlp.down_proj"},
        activations=("relu2",),
    )
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an Arcee checkpoint; by default, random weights")
    source = parser.parse_args().model
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = jaxllm.Config(vocab_size=100, num_hidden_layers=2, layers=LAYERS, **sizes)  # type: ignore[arg-type]
    params = jaxllm.load(source) if source else jaxllm.init(config, jax.random.key(0))
    with tempfile.TemporaryDirectory() as folder:
        jaxllm.save(params, folder, format="hf")
        params = jaxllm.load(folder)
    done = jaxllm.generate(params, [[1, 2, 3]], max_new_tokens=8)[0]
    print(params.config.model_type, done.token_ids)
