"""Real acceptance and speed-up, greedy and at batch 1, on SmolLM2. It checks every token.

python benchmarks/speculation.py [--target MODEL] [--drafter MODEL]
"""

import argparse
import time

import jaxllm

TEXT = (
    "Anna keeps bees on the hill behind the school. Every morning she walks up the narrow path, "
    "lifts the lid of each hive and listens. In June the frames are heavy with clover honey, and "
    "she carries them down one at a time. The neighbours buy most of it, and what is left goes to "
    "the market in October. Anna says that the work is slow, but that she has never been bored."
)
EDIT = f"Copy this text exactly, but change the name Anna to Maria:\n\n{TEXT}"
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me a recipe for pancakes.",
]


def compare(params: jaxllm.Params, texts: list[str], drafters: dict[str, jaxllm.Drafter]) -> None:
    chats = [[{"role": "user", "content": text}] for text in texts]
    plain = None
    for name, draft in {"plain": None, **drafters}.items():
        engine = jaxllm.Engine(
            params, draft=draft, max_batch_size=1, max_seq_len=256, prefix_cache=False
        )
        engine.generate(chats, max_new_tokens=2)  # compiles
        before, start = engine.stats, time.perf_counter()
        tokens = [done.token_ids for done in engine.generate(chats, max_new_tokens=96)]
        seconds, after = time.perf_counter() - start, engine.stats
        plain = plain or (tokens, seconds)
        if tokens != plain[0]:
            raise AssertionError(f"{name} changed the output")
        steps, drafted, accepted, count = (
            getattr(after, field) - getattr(before, field)
            for field in ("steps", "drafted_tokens", "accepted_tokens", "generated_tokens")
        )
        print(
            f"  {name}: {count} tokens in {steps} steps, {accepted} of {drafted} drafts accepted, "
            f"{count / seconds:.2f} tokens/s, speed-up {plain[1] / seconds:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    target, small = jaxllm.load(args.target), jaxllm.load(args.drafter)
    print("Editing a text")
    compare(target, [EDIT], {"n-gram": jaxllm.NGram()})
    print("Answering questions")
    chain, tree = jaxllm.DraftModel(small), jaxllm.DraftModel(small, tree=(2, 2, 1))
    compare(target, QUESTIONS, {"a chain of 4": chain, "a (2, 2, 1) tree": tree})


if __name__ == "__main__":
    main()
