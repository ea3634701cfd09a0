"""A drafter of your own: it knows a text that the reply will probably follow."""

import argparse

import jax.numpy as jnp
from jaxtyping import Array, Int

import jaxllm


class Prediction(jaxllm.Drafter):
    """Two branches: what follows the newest token's first place in the text, and its last."""

    text: Int[Array, " n"]
    tree = (2, 1, 1)

    def propose(self, tokens: Int[Array, " width"], length: Int[Array, ""]) -> Int[Array, " 6"]:
        same = self.text == tokens[length - 1]
        places = jnp.array([same.argmax(), len(same) - 1 - same[::-1].argmax()])
        drafts = self.text.at[places + jnp.arange(1, 4)[:, None]].get(mode="fill", fill_value=-1)
        return jnp.where(same.any(), drafts.ravel(), -1)  # level by level


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)
assert params.tokenizer is not None
guess = "January, February, March, April, May, June, July, August, September, October"
drafter = Prediction(jnp.array(params.tokenizer.encode(guess)))
engine = jaxllm.Engine(params, draft=drafter, max_batch_size=1, max_seq_len=128)
prompt = "The months of the year are January, February,"
print(prompt + engine.generate([prompt], max_new_tokens=20)[0].text)
print(engine.stats)
