"""A learned drafter's `config.json`: speculators', z-lab's, DeepSpec's or EAGLE-3's own."""

import dataclasses
from typing import Any, NamedTuple

from jaxllm import arguments
from jaxllm.checkpoint import hf_config
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families.family import FULL, SLIDING, Values
from jaxllm.speculative.learned import KINDS, DFlash, DSpark, Eagle3, LearnedDrafter

ARCHITECTURES = {
    "DFlashDraftModel": DFlash,
    "Qwen3DSparkModel": DSpark,
    "LlamaForCausalLMEagle3": Eagle3,
    "Eagle3LlamaForCausalLM": Eagle3,
}
# These describe the drafter as a whole, so a family must not read them as its layers' settings.
DRAFTER_FIELDS = {
    *("architectures", "auto_map", "is_causal"),
    *("layer_types", "sliding_window", "use_sliding_window"),
}
EAGLE_DRAFTS = 3  # where a config names no number


class _Parts(NamedTuple):
    """What each format says in its own way."""

    kind: type[LearnedDrafter]
    layers: Values
    taps: list[int] | None
    num_drafts: int | None
    options: Values


def describes_a_drafter(values: Values) -> bool:
    return "speculators_model_type" in values or _architecture(values) in ARCHITECTURES


def from_json(values: Values) -> LearnedDrafter:
    """Without its weights and its vocabulary."""
    if not describes_a_drafter(values):
        raise ValueError(
            f"it is neither in speculators' format nor one of {', '.join(ARCHITECTURES)}; a whole "
            "model drafts as jaxllm.DraftModel(jaxllm.load(source))"
        )
    read = _of_speculators if "speculators_model_type" in values else _of_others
    try:
        kind, layers, taps, count, own = read(values)
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from None
    arguments.choice("markov_head_type", own.get("markov_head_type") or "vanilla", ["vanilla"])
    options = {name: own[name] for name in kind.options() if own.get(name) is not None}
    config = _layers(layers, kind)
    if issubclass(kind, DFlash):
        if not taps or "mask_token_id" not in options:
            raise ValueError(f"it lacks {'mask_token_id' if taps else 'the layers that it reads'}")
        if (causal := own.get("causal", own.get("is_causal"))) is not None:
            if causal and len(config.windowed_layers) < config.num_hidden_layers:
                raise ValueError("it is causal, and only a layer with a window can be so here")
            options["sliding_window_non_causal"] = not causal
        count = count or kind({}, config, (), 1, **options).most_drafts
    return kind({}, config, tuple(taps or ()), count or EAGLE_DRAFTS, **options)


def to_json(drafter: LearnedDrafter, target: str | None) -> dict[str, Any]:
    """In speculators' format."""
    config, kind = drafter.config, drafter.KIND
    layers = hf_config.to_hf(dataclasses.replace(config, sliding_window=None, layers=()))
    layers |= {
        "layer_types": [SLIDING if spec.windowed else FULL for spec in config.layer_specs],
        "sliding_window": config.sliding_window,
        "use_sliding_window": bool(config.sliding_window),
    }
    proposal = {"proposal_type": "greedy", "speculative_tokens": drafter.num_drafts}
    return {
        "architectures": [f"{type(drafter).__name__}DraftModel"],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": drafter.vocab_size,
        _taps_field(type(drafter)): list(drafter.taps),
        **{name: getattr(drafter, name) for name in drafter.options()},
        **({"enable_confidence_head": False} if isinstance(drafter, DSpark) else {}),
    }


def _of_speculators(values: Values) -> _Parts:
    name = arguments.choice("speculators_model_type", values["speculators_model_type"], KINDS)
    first, *_ = _object(values, "speculators_config").get("proposal_methods") or [{}]
    layers, taps = _object(values, "transformer_layer_config"), values.get(_taps_field(KINDS[name]))
    return _Parts(KINDS[name], layers, taps, first.get("speculative_tokens"), values)


def _of_others(values: Values) -> _Parts:
    """Their configs are flat, and name the layers whose outputs they read."""
    if (kind := ARCHITECTURES[_architecture(values)]) is Eagle3:
        outputs = _object(values, "eagle_config").get(_taps_field(kind)) or ()
        own = {**values, "model_type": "llama"}  # it may name the target's
        layers: Values = own
    else:
        own = {**values, **_object(values, "dflash_config"), "sample_from_anchor": kind is DSpark}
        outputs, layers = own["target_layer_ids"], values
    taps = [arguments.integer("each layer that it reads", n, least=-1) + 1 for n in outputs]
    return _Parts(kind, layers, taps, None, own)


def _object(values: Values, name: str) -> Values:
    if not isinstance(found := values.get(name) or {}, dict):
        raise ValueError(f"{name} must be an object, not {arguments.brief(found)}")
    return found


def _layers(values: Values, kind: type[LearnedDrafter]) -> Config:
    """DFlash has Qwen3's layers, whatever model its sizes were taken from."""
    plain = {name: value for name, value in values.items() if name not in DRAFTER_FIELDS}
    family = plain.setdefault("model_type", "qwen3")
    if kind is Eagle3:
        arguments.choice("the layer's model_type", family, ("llama", "qwen3"))
    elif family != "qwen3":
        plain = {"head_dim": None} | plain | {"model_type": "qwen3"}
    config = hf_config.from_hf(plain | {"tie_word_embeddings": False})
    window, types = values.get("sliding_window"), values.get("layer_types") or ()
    if not (window and SLIDING in types):
        return config
    specs = [LayerSpec(windowed=name == SLIDING) for name in types]
    return dataclasses.replace(config, sliding_window=window, layers=specs)


def _architecture(values: Values) -> str:
    """EAGLE-3's first checkpoints call themselves a Llama."""
    name = "".join(map(str, values.get("architectures") or ()))
    return f"{name}Eagle3" if name == "LlamaForCausalLM" and "draft_vocab_size" in values else name


def _taps_field(kind: type[LearnedDrafter]) -> str:
    return f"{'eagle_' * (kind is Eagle3)}aux_hidden_state_layer_ids"
