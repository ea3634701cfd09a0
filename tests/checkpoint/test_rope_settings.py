"""A RoPE setting is applied, or read by the family, or refused by name."""

import json

import pytest

import jaxllm
from jaxllm.checkpoint import hf_config
from jaxllm.models import families
from tests import models

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
SLIDING = {"rope_type": "default", "rope_theta": 20.0}
# For each setting: config.json's values with it, and the way to it in them.
SETTINGS = {
    "llama_4_scaling_beta": (
        {"rope_parameters": LINEAR | {"llama_4_scaling_beta": 0.1}},
        lambda values: values["rope_parameters"]["llama_4_scaling_beta"],
    ),
    "partial_rotary_factor": (
        {"rope_parameters": LINEAR | {"partial_rotary_factor": 0.5}},
        lambda values: values["rope_parameters"].get("partial_rotary_factor"),
    ),
    "sliding_attention": (
        {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": SLIDING}},
        lambda values: values["rope_parameters"]["sliding_attention"]["rope_theta"],
    ),
    "rotary_pct": ({"rotary_pct": 0.25}, lambda values: values["rotary_pct"]),
    "no_rope_layers": ({"no_rope_layers": [1, 0]}, lambda values: values.get("no_rope_layers")),
}


def values_of(name):
    return json.loads((models.REFERENCE / "models" / name / "config.json").read_text())


@pytest.fixture
def own_config(monkeypatch):
    def config(changes, **fields):
        family = jaxllm.Family(model_type="own", architecture="OwnForCausalLM", **fields)
        monkeypatch.setitem(families.FAMILIES, "own", family)
        named = {"model_type": "own", "architectures": None}
        return hf_config.from_hf(values_of("linear") | named | changes)

    return config


@pytest.mark.parametrize("name", SETTINGS)
def test_a_family_of_ones_own_must_read_the_setting(own_config, name):
    changes, look_up = SETTINGS[name]
    with pytest.raises(ValueError, match=name) as raised:
        own_config(changes)
    assert "transformers" not in str(raised.value)
    config = own_config(changes, read=lambda values: {"extra": {"own": look_up(values)}})
    assert config.extra["own"] and config.rope == models.reference("linear")[0].config.rope


PARTIAL = ("phi", "gemma4", "glm4", "qwen3_5", "qwen3_next")


@pytest.mark.parametrize(
    "name", [n for n in models.WRITTEN_BY_TRANSFORMERS if not n.startswith(PARTIAL)]
)
def test_no_other_family_takes_a_partial_rotary_factor(name):
    with pytest.raises(ValueError, match="partial_rotary_factor, which the family"):
        hf_config.from_hf(values_of(name) | {"partial_rotary_factor": 0.5})


def test_a_family_rotates_part_of_a_head(own_config):
    changes, look_up = SETTINGS["partial_rotary_factor"]
    config = own_config(changes, read=lambda values: {"partial_rotary_factor": look_up(values)})
    assert (config.head_dim, config.rotary_dim) == (16, 8)


@pytest.mark.parametrize(
    "setting", [{"type": "linear"}, {"partial_rotary_factor": 0.5}, {"llama_4_scaling_beta": 0.1}]
)
def test_the_windowed_layers_have_a_theta_and_no_more(setting):
    values = values_of("gemma3")
    values["rope_parameters"]["sliding_attention"] |= setting
    with pytest.raises(ValueError, match=f"windowed layers' RoPE cannot have {min(setting)}"):
        hf_config.from_hf(values)


def test_deepseeks_gain_on_the_scores_needs_yarn():
    values = values_of("deepseek_v3")
    values["rope_parameters"]["rope_type"] = "linear"
    with pytest.raises(ValueError, match="the rope_type with mscale_all_dim"):
        hf_config.from_hf(values)
