"""A bad argument gets an error that names it, before anything is compiled."""

import dataclasses

import jax
import pytest

import jaxllm
from jaxllm import LayerSpec, lora

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": ["windowed"]}, "layers must list LayerSpecs"),
        ({"moe": {"num_experts": 4}}, "moe must be a MoEConfig"),
        ({"layers": [LayerSpec(moe=True)]}, "the config needs moe too"),
        ({"latent": jaxllm.LatentConfig(), "layers": [LayerSpec()]}, "needs latent=True"),
        ({"rope_scaling": "llama3"}, "rope_scaling"),
        ({"extra": {"a": {1}}}, "extra"),
        ({"query_scaling": 0.1}, r"must be \(beta, period\)"),
    ],
)
def test_a_config(params, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(params.config, **changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": 1}, "regex must be a string"),
        ({"json_schema": 1}, "json_schema must be a dict or a string"),
        ({"tools": ["add"]}, "tools must hold JSON schemas or functions"),
        ({"chat_template_kwargs": {1: 2}}, "chat_template_kwargs must be a dict"),
        ({"logit_bias": [1]}, "logit_bias must be a dict"),
        ({"presence_penalty": "1"}, "presence_penalty must be a number"),
        ({"stop_token_ids": 1}, "stop_token_ids must be a list"),
        ({"sampling": {"top_k": 1}}, "sampling takes jaxllm.Sampling objects"),
    ],
)
def test_sampling_options(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxllm.generate(params, "hi", **options)


CALLS = {
    "takes no sliding window": lambda _: LayerSpec(latent=True, windowed=True),
    "mlp must be": lambda _: LayerSpec(mlp="swiglu"),
    "config must be a jaxllm.Config": lambda _: jaxllm.init("llama-3.1-8b", KEY),
    "adapter must come from": lambda p: p.with_adapter({}),
    "hooks must": lambda p: p.with_hooks([len]),
    "has two hooks": lambda p: p.with_hooks({-1: max, p.config.num_hidden_layers - 1: min}),
    "targets must list some of": lambda p: lora.init(p, KEY, targets="q_proj"),
    "no adapter to merge": lora.merge,
    "n must be 1": lambda p: jaxllm.stream(p, "hi", n=2),
    "source is empty": lambda _: jaxllm.load(""),
    "source must be": lambda _: jaxllm.load(None),
    "subfolder must be a string": lambda _: jaxllm.load(".", subfolder=1),
    "is a local folder": lambda _: jaxllm.load(".", revision="main"),
    "has no subfolder": lambda _: jaxllm.load(".", subfolder="absent"),
    "must be a folder's path": lambda p: jaxllm.save(p, ""),
    "is a file": lambda p: jaxllm.save(p, __file__),
    "cannot be replaced as a whole": lambda p: jaxllm.save(p, "."),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_call(params, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        CALLS[message](params)
