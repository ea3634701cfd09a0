"""Two turns: the model writes a product, a tool computes it, and the model goes on."""

import argparse
import re

import jax
import numpy as np

import jaxllm

PROMPT = """Q: What do 3 boxes of 4 eggs hold?
A: calc(3 * 4) = 12. They hold 12 eggs.
Q: What do 17 crates of 23 apples hold?
A:"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)
if (tokenizer := params.tokenizer) is None:
    raise SystemExit("the model has no tokenizer.json")


def calculator(text: str) -> str:
    call = re.search(r"calc\((\d+) \* (\d+)\) =$", text)
    return f" {int(call[1]) * int(call[2])}." if call else " error."


keys, prompt = jax.random.split(jax.random.key(0)), tokenizer.encode(PROMPT)
call, newline = (tokenizer.encode(text, add_special_tokens=False) for text in (") =", "\n"))
first = jaxllm.rollout(
    params, np.array([prompt]), np.array([len(prompt)]), keys[0],
    max_new_tokens=16, temperature=0.5, n=4, stop_sequences=[call],
)  # fmt: skip

# A row that called no tool gets no answer, and so has no second turn.
answers, lengths = np.zeros((4, 16), int), np.zeros(4, int)
for row in np.flatnonzero(first.stopped).tolist():
    text = tokenizer.decode(first.tokens[row].tolist()[: first.lengths[row]])
    answer = tokenizer.encode(calculator(text), add_special_tokens=False)[:16]
    answers[row, : len(answer)], lengths[row] = answer, len(answer)
out = jaxllm.rollout(
    params, answers, lengths, keys[1],
    max_new_tokens=12, temperature=0.5, after=first, stop_sequences=[newline],
)  # fmt: skip

# A loss would weigh these. The mask leaves out the prompt and the tool's answer.
logprobs = jaxllm.score(params, out.sequences, out.sequence_lengths) * out.loss_mask
for row, length in enumerate(out.sequence_lengths.tolist()):
    text = tokenizer.decode(out.sequences[row].tolist()[len(prompt) : length])
    print(f"logprob {logprobs[row].sum():6.2f}  {text!r}")
