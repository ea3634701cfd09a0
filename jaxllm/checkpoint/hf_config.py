"""Hugging Face's `config.json`, to a `Config` and back."""

import dataclasses
from typing import Any, NoReturn

from jaxllm import arguments
from jaxllm.checkpoint import rope_settings
from jaxllm.config.model import SIZES, Config
from jaxllm.models.families import FAMILIES
from jaxllm.models.families.family import FULL, SLIDING, Family, Values

COPIED = (*SIZES, "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings")
GUIDE = "docs/models.md lists the families, and says which others you can add"
# What no Family can add, with the fields of config.json, or the layer_types, that give it away.
OUT_OF_REACH = {
    "attention in chunks": ("chunked_attention",),
    "an encoder": ("is_encoder_decoder",),
    "ALiBi": ("alibi",),
    "attention and the MLP side by side": ("use_parallel_residual", "parallel_attn"),
}


def from_hf(file: Values) -> Config:
    family = _family(file)
    if family.model_type != file["model_type"]:
        file = {n: file[n] for n in ["tie_word_embeddings"] if n in file} | text_config(file)
    values = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, **family.defaults, **file}
    if missing := [name for name in SIZES if name not in values]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    activation = values.get("hidden_act", family.activations[0])
    if activation not in family.activations:
        _refuse(f"hidden_act must be {family.activations[0]!r}, not {arguments.brief(activation)}")
    usual = {"rope_interleaved": [False], "is_causal": [True]}
    for name, supported in (usual | {"use_bidirectional_attention": [False, "vision"]}).items():
        if values.get(name) not in (None, *supported):
            _refuse(f"{name}={values[name]!r} is not supported")

    watched = rope_settings.Watched(values, looked_up := set[str]())
    try:
        own = family.read(watched)
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from None
    rope = rope_settings.read(values, family, looked_up | own.keys())
    if own.get("layers") and not any(spec.windowed for spec in own["layers"]):
        own["sliding_window"] = None
    copied = {name: values[name] for name in COPIED if name in values}
    config = Config(**copied | rope | own, model_type=family.model_type)
    if config.latent and rope["rope_scaling"].get("mscale_all_dim"):
        # It scales DeepSeek's scores with any kind of scaling, and a `Config` keeps it for yarn.
        kind = config.rope.rope_type
        arguments.choice("the rope_type with mscale_all_dim", kind, ("yarn", "default"))
    _check_layer_types(values.get("layer_types"), config)
    return config


def tied_as_stored(config: Config, file: Values, has_head: bool) -> Config:
    """A multimodal model has `tie_word_embeddings` on two levels, each with a default of its own.
    Unless both say the same, the tensors decide."""
    outer, inner = (own.get("tie_word_embeddings") for own in (file, text_config(file)))
    if config.model_type == file["model_type"] or (outer is not None and outer == inner):
        return config
    tied = not has_head or (config.tie_word_embeddings and outer is not False)
    return dataclasses.replace(config, tie_word_embeddings=tied)


def to_hf(config: Config) -> dict[str, Any]:
    """As the first family that fits, in transformers 4's spelling, which version 5 reads too."""
    for family in sorted(FAMILIES.values(), key=lambda f: f.model_type != config.model_type):
        values = {name: getattr(config, name) for name in (*COPIED, "rope_theta")} | {
            "architectures": [family.architecture],
            "model_type": family.model_type,
            "hidden_act": family.activations[0],
            "rope_scaling": config.rope.as_dict() if config.rope_scaling else None,
        }
        try:
            values |= family.write(config)
            if "rope_parameters" in values and not values["rope_scaling"]:
                del values["rope_scaling"]  # in transformers, even a null would replace them
            if from_hf(values) == dataclasses.replace(config, model_type=family.model_type):
                return values
        except ValueError:
            continue
    raise ValueError(
        "no model of transformers, and no registered family, has this combination of settings; "
        "save it with format='jaxllm'"
    )


def _family(values: Values) -> Family:
    kind, named = values.get("model_type"), values.get("architectures")
    for family in FAMILIES.values():
        kinds = dict(filter(None, [(family.model_type, family.architecture), family.multimodal]))
        of_text = text_config(values).get("model_type", family.model_type)
        another = (
            kind != family.model_type and of_text != family.model_type and of_text in list(FAMILIES)
        )
        if isinstance(kind, str) and kind in kinds and not another:
            break
    else:
        _refuse_family(values)
    # A model without its head is whole if its embeddings are tied.
    known = {kinds[kind], family.architecture.replace("ForCausalLM", "Model")}
    if named and str(named).lower() not in [str([name]).lower() for name in known]:
        _refuse(f"the architecture {arguments.brief(named)} is not supported, only {kinds[kind]}")
    code = values.get("auto_map") or {}
    copy = f"{family.shipped_code}.{family.architecture}"
    if "AutoModelForCausalLM" in code and not (family.shipped_code and copy in str(code)):
        raise ValueError(
            "it names model code of its own (auto_map), and jaxllm never runs remote code; if the "
            f"model is a plain {family.architecture}, remove auto_map"
        )
    return family


def text_config(values: Values) -> dict[str, Any]:
    if not isinstance(text := values.get("text_config") or {}, dict):
        raise ValueError(f"text_config must be an object, not {arguments.brief(text)}")
    return text


def _refuse_family(values: Values) -> NoReturn:
    reason = f"model_type {arguments.brief(values.get('model_type'))} is not supported"
    if "speculators_model_type" in values:
        raise ValueError(
            "it is a learned drafter, which jaxllm.drafters.load(params, source) reads"
        )
    values = {**values, **text_config(values)}
    signs = {name for name, value in values.items() if value}
    if isinstance(kinds := values.get("layer_types"), list):
        signs |= set(map(str, kinds))
    if lacking := [what for what, own in OUT_OF_REACH.items() if signs.intersection(own)]:
        raise ValueError(
            f"{reason}: it has {' and '.join(lacking)}, which jaxllm lacks and which a family of "
            "your own cannot add"
        )
    _refuse(reason)


def _check_layer_types(kinds: object, config: Config) -> None:
    """In transformers they shape the cache even where the model does not read them."""
    ours = [SLIDING if spec.windowed else FULL for spec in config.layer_specs]
    no_window = not config.sliding_window and kinds == [SLIDING] * len(ours)
    if isinstance(kinds, list):  # a family names its recurrent layers as it likes
        recurrent = config.recurrent_layers
        kinds = [FULL if n in recurrent and x != FULL else x for n, x in enumerate(kinds)]
    if kinds and kinds != ours and not no_window:
        _refuse(f"its layers differ (layer_types) in a way that a {config.model_type}'s cannot")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"{reason}; {GUIDE}")
