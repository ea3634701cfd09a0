"""The shape of a model. Field names follow Hugging Face's `config.json`."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from flax.core import FrozenDict

from jaxllm import arguments
from jaxllm.config.blocks import DeltaNetConfig, LatentConfig, MoEConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.named_shapes import SHAPES
from jaxllm.config.rope_scaling import RopeScaling
from pallas_kernels.gemm import Activation

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
FLAGS = (
    "tie_word_embeddings",
    "qkv_bias",
    "out_bias",
    "mlp_bias",
    "qk_norm",
    "qk_norm_across_heads",
    "attention_sinks",
    "attention_gate",
    "layer_gains",
)
SHARDED = ("num_key_value_heads", "num_attention_heads", "intermediate_size")
SHARDED_IN_BLOCKS = {
    "moe": ("num_experts", "shared_intermediate_size"),
    "delta_net": ("num_key_heads", "num_value_heads"),
}
BLOCK_CONFIGS: dict[str, Any] = {
    "moe": MoEConfig,
    "latent": LatentConfig,
    "delta_net": DeltaNetConfig,
}
FACTORS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
OPTIONAL = ("attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping")
NOT_LATENT = ("attention_multiplier", "attn_logit_softcapping", "attention_sinks", "qk_norm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder. The defaults describe a Llama, and the other families are settings of it.

    Attributes:
        num_key_value_heads: 0 or None means as many as query heads.
        head_dim: 0 or None means `hidden_size // num_attention_heads`. With `latent`, it counts
            only the channels that rotate.
        rope_scaling: A mapping like transformers' `rope_scaling`; it is kept in a frozen form.
        partial_rotary_factor: The share of each head's channels that rotate.
        sliding_window: How many tokens a query sees, itself included, in a windowed layer.
        model_type: The family's name in transformers. It changes no result.
        layers: A pattern of specs that repeats over the layers. Without one they are Llama's,
            and all of them are windowed if there is a `sliding_window`.
        activation: That of the MLP's gate.
        rms_norm_offset: Is added to the scales of every norm.
        qk_norm_across_heads: `qk_norm` treats a token's queries as one vector, and its keys too.
        attention_multiplier: The scale of the scores; None means `1 / sqrt(head_dim)`.
        logits_scaling: Divides the logits.
        attention_sinks: Each head has a learned logit, which takes attention and has no value.
        attention_gate: Each head's output is weighed by a sigmoid, projected with its query.
        query_scaling: `(beta, period)` scales a query by `1 + beta * log(1 + position // period)`.
        layer_embedding_size: Unless it is 0, each layer adds a token embedding of this size.
        layer_gains: Each layer's output is multiplied by a stored number.
        delta_net: For the recurrent layers that have no block of their own.
        moe: For the layers whose specs ask for it, and `latent` likewise. Without `layers`, all do.
        extra: Settings for a block of your own: numbers, strings and tuples of them.
        num_shards: Inside a block on a mesh, how many devices share the sizes. Leave it at 1.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | Mapping[str, Any] | None = None
    partial_rotary_factor: float = 1.0
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None
    model_type: str = "llama"
    layers: Sequence[LayerSpec] = ()
    activation: Activation = "silu"
    rms_norm_offset: float = 0.0
    qk_norm_across_heads: bool = False
    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    attention_sinks: bool = False
    moe: MoEConfig | None = None
    latent: LatentConfig | None = None
    delta_net: DeltaNetConfig | None = None
    attention_gate: bool = False
    query_scaling: tuple[float, int] | None = None
    layer_embedding_size: int = 0
    layer_gains: bool = False
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    num_shards: int = dataclasses.field(default=1, repr=False)

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {n: arguments.integer(n, getattr(self, n)) for n in SIZES}
        heads = self.num_attention_heads
        for name, default in (
            ("num_key_value_heads", heads),
            ("head_dim", self.hidden_size // heads),
        ):
            checked[name] = arguments.integer(name, getattr(self, name) or default)
        for name in FLAGS:
            arguments.flag(name, getattr(self, name))
        arguments.choice("activation", self.activation, get_args(Activation))
        arguments.number("rms_norm_offset", self.rms_norm_offset, zero=True)
        given = [name for name in OPTIONAL if getattr(self, name) is not None]
        for name in ("rms_norm_eps", "rope_theta", *FACTORS, *given):
            checked[name] = arguments.number(name, getattr(self, name))
        arguments.number("partial_rotary_factor", self.partial_rotary_factor, most=1)
        arguments.integer("layer_embedding_size", self.layer_embedding_size, least=0)
        if self.query_scaling is not None:
            if self.qk_norm or self.latent:
                raise ValueError("query_scaling goes with neither qk_norm nor latent attention")
            beta, period = arguments.pair("query_scaling", self.query_scaling, "beta, period")
            checked["query_scaling"] = (
                arguments.number("query_scaling's beta", beta, zero=True),
                arguments.integer("query_scaling's period", period),
            )
        if self.sliding_window is not None:
            checked["sliding_window"] = arguments.integer("sliding_window", self.sliding_window)
        checked |= {"layers": self._checked_layers(), "extra": _frozen(self.extra)}
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        rope = RopeScaling.parse(self.rope_scaling, self.max_position_embeddings, self.rotary_dim)
        object.__setattr__(self, "rope_scaling", None if rope.rope_type == "default" else rope)
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError(f"RoPE rotates pairs, but {self.rotary_dim} channels are to rotate")
        for spec in dict.fromkeys(self.layers):
            self.of_layer(spec)
        self._check_caches()

    def _checked_layers(self) -> tuple[LayerSpec, ...]:
        """The shortest pattern, so that equal models have equal configs."""
        given = self.layers
        if not isinstance(given, Sequence) or not all(isinstance(s, LayerSpec) for s in given):
            raise arguments.WrongType(f"layers must list LayerSpecs, not {arguments.brief(given)}")
        specs = self.layer_specs
        if bool(self.windowed_layers) != (self.sliding_window is not None):
            raise ValueError(
                f"sliding_window is {self.sliding_window}, and {len(self.windowed_layers)} of the "
                "layers are windowed; set both, or neither"
            )
        wanted = {
            "moe": any(spec.moe for spec in specs),
            "latent": any(spec.latent for spec in specs),
            "delta_net": any(spec.recurrent and not spec.attention for spec in specs),
        }
        for name, kind in BLOCK_CONFIGS.items():
            if not isinstance(own := getattr(self, name), kind | None):
                raise arguments.WrongType(
                    f"{name} must be a {kind.__name__}, not {arguments.brief(own)}"
                )
            if own is None and wanted[name]:
                field = "recurrent" if name == "delta_net" else name
                raise ValueError(f"some layers have {field}=True, so the config needs {name} too")
        if self.latent and not all(spec.latent for spec in specs):
            raise ValueError("with latent attention, every layer's spec needs latent=True")
        for name in NOT_LATENT if self.latent else ():
            if getattr(self, name):
                raise ValueError(f"latent attention has no {name}")
        period = next(n for n in range(1, len(specs) + 1) if specs[n:] == specs[:-n])
        return () if specs[:period] == (self._usual_layer,) else specs[:period]

    def _check_caches(self) -> None:
        """Layers of a kind share their pages, so they must cache arrays of one shape."""
        kinds: dict[str, set[Any]] = {"recurrent": set(), "windowed": set(), "other": set()}
        for spec in self.layer_specs:
            kind = "recurrent" if spec.recurrent else "windowed" if spec.windowed else "other"
            if spec.shares_kv and not kinds[kind]:
                raise ValueError(
                    "a layer with shares_kv needs an earlier one like it that has keys"
                )
            heads = (
                spec.num_key_value_heads or self.num_key_value_heads,
                spec.head_dim or self.head_dim,
            )
            kinds[kind].add(spec.attention if spec.recurrent else heads)
            if len(kinds[kind]) > 1:
                what = "block" if spec.recurrent else "number and size of KV heads"
                raise ValueError(f"the {kind} layers must all have the same {what}")
        if len(self.recurrent_layers) == self.num_hidden_layers:
            raise ValueError("a model needs at least one layer that is not recurrent")

    @property
    def _usual_layer(self) -> LayerSpec:
        windowed = self.sliding_window is not None
        return LayerSpec(windowed=windowed, moe=bool(self.moe), latent=bool(self.latent))

    @classmethod
    def named(cls, name: str) -> Self:
        """A published shape, such as `"llama-3.1-8b"`. An unknown name's error lists them all."""
        return cls(**SHAPES[arguments.choice("the shape's name", name, SHAPES)])

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """One for each layer."""
        pattern = self.layers or [self._usual_layer]
        return tuple(pattern[index % len(pattern)] for index in range(self.num_hidden_layers))

    @property
    def windowed_layers(self) -> tuple[int, ...]:
        return tuple(index for index, spec in enumerate(self.layer_specs) if spec.windowed)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return tuple(index for index, spec in enumerate(self.layer_specs) if spec.recurrent)

    @property
    def full_layers(self) -> tuple[int, ...]:
        """Those that attend to the whole text, and cache keys of their own."""
        specs = enumerate(self.layer_specs)
        return tuple(n for n, s in specs if not (s.windowed or s.recurrent or s.shares_kv))

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one reads."""
        specs = self.layer_specs
        own = (n for n in range(layer, -1, -1) if not (specs[n].shares_kv or specs[n].recurrent))
        return next(n for n in own if specs[n].windowed == specs[layer].windowed)

    @property
    def cached_shape(self) -> tuple[int, int, int]:
        """A layer's KV heads, and the channels of each key and of each value that it caches."""
        if self.latent:
            return 1, self.latent.kv_lora_rank + self.head_dim, 0
        return self.num_key_value_heads, self.head_dim, self.head_dim

    @property
    def sharded_sizes(self) -> dict[str, int]:
        """Those that divide over the `"model"` axis of a mesh."""
        sizes = {name: getattr(self, name) for name in SHARDED}
        for index, spec in enumerate(self.layers):
            sizes |= {f"{n} of layer {index}": x for n, x in spec.own_sizes.items() if n in SHARDED}
        for name, fields in SHARDED_IN_BLOCKS.items():
            sizes |= {n: getattr(block, n) for n in fields if (block := getattr(self, name))}
        return sizes

    def shard(self, count: int) -> Self:
        """The smaller model that each of `count` devices runs."""

        def divided(whole: Any, names: Sequence[str]) -> dict[str, Any]:
            return {n: size // count for n in names if (size := getattr(whole, n, None))}

        sizes = divided(self, SHARDED)
        sizes["layers"] = [dataclasses.replace(s, **divided(s, SHARDED)) for s in self.layers]
        for name, fields in SHARDED_IN_BLOCKS.items():
            if block := getattr(self, name):
                sizes[name] = dataclasses.replace(block, **divided(block, fields))
        return dataclasses.replace(self, **sizes, num_shards=self.num_shards * count)

    @property
    def query_factor(self) -> float:
        """What turns the kernels' scale of the scores into the model's."""
        return (self.attention_multiplier or self.head_dim**-0.5) / self.head_dim**-0.5

    @functools.lru_cache(256)  # noqa: B019, since every call of `generate` asks several times
    def of_layer(self, spec: LayerSpec) -> Self:
        """With the layer's own sizes and RoPE."""
        own: dict[str, Any] = {**spec.own_sizes, **spec.own_rope}
        own |= {"rope_scaling": None} if spec.own_rope else {}
        return dataclasses.replace(self, **own, layers=()) if own else self

    @property
    def rope(self) -> RopeScaling:
        return self.rope_scaling if isinstance(self.rope_scaling, RopeScaling) else RopeScaling()

    @property
    def rotary_dim(self) -> int:
        whole = self.rope.rope_type == "proportional"
        return self.head_dim if whole else int(self.head_dim * self.partial_rotary_factor)

    @property
    def window_left(self) -> int:
        """The sliding window as the kernels count it."""
        return -1 if self.sliding_window is None else self.sliding_window - 1

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for, RoPE's stretch included."""
        rope, length = self.rope, self.max_position_embeddings
        if any(spec.own_rope for spec in self.layers):  # Gemma 3's length includes its stretch
            return length
        if rope.rope_type in ("linear", "dynamic"):
            return max(length, int(length * rope.factor))
        if rope.rope_type == "yarn":
            return max(length, int(rope.original_max_position_embeddings * rope.factor))
        return length


def _frozen(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    def frozen(value: Any) -> Any:
        if isinstance(value, dict):
            return FrozenDict({name: frozen(item) for name, item in value.items()})
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    try:
        return frozen(json.loads(json.dumps(dict(extra), default=dict)))
    except (TypeError, ValueError):
        raise arguments.WrongType(
            f"extra must be like JSON, not {arguments.brief(extra)}"
        ) from None
