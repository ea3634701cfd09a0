"""Tiny models for the tests, with a tokenizer of one token per byte."""

import contextlib
import functools
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import jaxllm
from jaxllm.engine import launch
from jaxllm.models.generation_config import GenerationConfig
from jaxllm.models.weight_layout import nest, weight_shapes
from jaxllm.text.tokenizer import Tokenizer

REFERENCE = Path(__file__).parent / "reference"
WRITTEN_BY_TRANSFORMERS = sorted(path.name for path in (REFERENCE / "models").iterdir())
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

# An engine takes about ten seconds to compile, so tests share these sizes wherever they can. The
# first are also those that `generate` chooses for up to eight prompts.
DEFAULT_SIZES = {"max_batch_size": 8}
SMALL_POOL = {"max_batch_size": 8, "page_size": 8, "num_pages": 16}

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def flags(sizes):
    """These options of an engine, as the command line spells them."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]


def byte_tokenizer():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    core.add_special_tokens(["<s>", "</s>"])
    core.decoder = tokenizers.decoders.ByteFallback()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return Tokenizer(
        {
            "tokenizer.json": core.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }
    )


def tiny(seed=0, dtype="float32", **changes):
    """Its weights are large enough for every token of the context to matter. It has no end token,
    and speaks ASCII."""
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = jaxllm.Config(vocab_size=VOCAB, **shape | heads | changes)
    params = jaxllm.init(config, jax.random.key(seed), dtype=dtype)
    gain = 60 / config.hidden_size**0.5
    params = jax.tree.map(lambda w: w * gain if w.ndim > 1 else w, params)
    params.weights["head"] = params.weights["head"].at[128:].set(0)
    return params.replace(tokenizer=byte_tokenizer())


def fading(decay, score, layer, head, query, key):
    """A score function that reads all it is given, and is NaN for the keys that causality hides."""
    bias = decay[layer, head] * jnp.log(1.0 + query - key) + jnp.cos(0.3 * key + 0.2 * query)
    return jnp.where((key % 5 == head) & (key != query), -jnp.inf, score * 0.8 - bias)


def with_fading(params, seed=0):
    shape = params.config.num_hidden_layers, params.config.num_attention_heads
    decay = np.random.default_rng(seed).uniform(-1, 1, shape).astype("float32")
    return params.with_score_mod(jax.tree_util.Partial(fading, decay))


def with_adapter(params):
    """One that changes the model, as a new one does not."""
    adapter = jaxllm.lora.init(params, jax.random.key(0), rank=4)
    rng = np.random.default_rng(0)
    shaken = jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape).astype(x.dtype), adapter)
    return params.with_adapter(shaken)


def abstract(config):
    """A model in bfloat16, without its memory."""
    shapes = weight_shapes(config).items()
    return jaxllm.Params(nest({n: jax.ShapeDtypeStruct(s, "bfloat16") for n, s in shapes}), config)


def similar(params):
    """A model that often agrees with `params`."""
    rng = np.random.default_rng(0)

    def shaken(w):
        return (np.asarray(w) * (1 + 0.15 * rng.standard_normal(w.shape))).astype(w.dtype)

    return jax.tree.map(shaken, params)


def with_defaults(params, **values):
    return params.replace(generation_config=GenerationConfig.from_dict(values))


def prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(32, 127, length).tolist() for length in lengths]


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


def assert_greedy(params, completions):
    """Checks each token against the model run without a cache."""
    for done in completions:
        tokens = done.prompt_token_ids + done.token_ids
        logits = jaxllm.forward(params, [tokens + [0] * (-len(tokens) % 128)])[0]
        expected = np.argmax(logits, axis=1)[len(done.prompt_token_ids) - 1 : len(tokens) - 1]
        assert done.token_ids == expected.tolist()


def swap_weights(engine, steps):
    """Lets an engine's one request go on under another model after this many steps. Returns that
    model, the tokens from before the swap, and the completion."""
    before = [token for _ in range(steps) for update in engine.step() for token in update.token_ids]
    engine.update_params(other := tiny(seed=1))
    while engine.busy:
        updates = engine.step()
    done = updates[-1].completion
    assert 0 < len(before) < len(done.token_ids) - 4
    return other, before, done


@contextlib.contextmanager
def traced_afresh():
    """The engine's step is traced again inside, so that it sees a patch, and nowhere else."""

    def copy_of(function):
        return functools.wraps(function)(lambda *args, **static: function(*args, **static))

    names = ("decode_steps", "model_half", "sampler_half")
    with mock.patch.multiple(launch, **{name: copy_of(getattr(launch, name)) for name in names}):
        yield


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def reference(name):
    """A checkpoint that transformers wrote, and the logits that it gave."""
    folder = REFERENCE / "models" / name
    return jaxllm.load(folder, dtype="float32"), np.load(folder / "expected.npz")
