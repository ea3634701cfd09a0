"""SmolLM3: every fourth layer has no RoPE. SmolLM2 is a Llama."""

from typing import Any

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families.family import Family, Values, read_windows, write_windows
from jaxllm.models.families.llama import LLAMA


def read(values: Values) -> dict[str, Any]:
    count = arguments.integer("num_hidden_layers", values["num_hidden_layers"])
    period = arguments.integer("no_rope_layer_interval", values.get("no_rope_layer_interval", 4))
    # In spite of its name, the list has a 1 for each layer with RoPE.
    ropes = values.get("no_rope_layers") or [(index + 1) % period for index in range(count)]
    if not isinstance(ropes, list) or len(ropes) < count:
        raise ValueError(f"no_rope_layers must list {count} layers, not {arguments.brief(ropes)}")
    uses = bool(values.get("use_sliding_window") and values.get("sliding_window"))
    windows = read_windows(values, lambda index: uses and not ropes[index])
    layers = [LayerSpec(windowed=w, rope=bool(ropes[i])) for i, w in enumerate(windows)]
    return LLAMA.read(values) | {"layers": layers, "sliding_window": values.get("sliding_window")}


def write(config: Config) -> dict[str, Any]:
    ropes = [int(spec.rope) for spec in config.layer_specs]
    own = {"no_rope_layers": ropes, "use_sliding_window": bool(config.sliding_window)}
    return LLAMA.write(config) | write_windows(config) | own


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
    },
    read=read,
    write=write,
)
