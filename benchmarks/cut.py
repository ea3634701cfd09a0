"""Writes a model's first layers and vocabulary rows as a small Hugging Face folder.

python benchmarks/cut.py MODEL FOLDER [--layers 4] [--vocab 8192]
"""

import argparse
import dataclasses

import jaxllm


def cut(params: jaxllm.Params, layers: int, vocab: int) -> jaxllm.Params:
    """The tokenizer stays whole, so it can give ids that the cut does not have."""
    whole = params.config
    if layers > whole.num_hidden_layers or vocab > whole.vocab_size:
        raise ValueError(
            f"the model has only {whole.num_hidden_layers} layers and "
            f"{whole.vocab_size} vocabulary rows"
        )
    config = dataclasses.replace(whole, num_hidden_layers=layers, vocab_size=vocab)
    dropped = {f"layer_{index}" for index in range(layers, whole.num_hidden_layers)}
    weights = {
        name: weight[:vocab] if name in ("embedding", "head") else weight
        for name, weight in params.weights.items()
        if name not in dropped
    }
    return dataclasses.replace(params, weights=weights, config=config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocab", type=int, default=8192)
    args = parser.parse_args()
    try:
        params = cut(jaxllm.load(args.model, dtype="bfloat16"), args.layers, args.vocab)
        jaxllm.save(params, args.folder, format="hf")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
