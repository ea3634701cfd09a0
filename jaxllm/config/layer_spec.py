"""What may differ from one layer of a model to the next."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from jaxllm import arguments

Norms = Literal["before", "after", "both"]
BLOCKS: dict[str, type] = {}  # the registered ones, by the name under which a model is saved


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The defaults describe a layer of Llama.

    Attributes:
        windowed: Whether its queries see only the config's `sliding_window`.
        rope: Whether its queries and keys get RoPE.
        rope_theta: Its own, in place of the config's. Its RoPE then has no `rope_scaling`.
        partial_rotary_factor: Likewise.
        norms: Whether each of its two blocks has an RMS norm on its input, its output or both.
        moe: Whether its MLP is the config's mixture of experts.
        latent: Whether it has the config's latent attention, and caches latent rows.
        recurrent: Whether it keeps a state in place of keys and values. Its usual block is then the
            config's delta net.
        shares_kv: Whether it attends to the keys and values of the last layer like it that has any.
        head_dim: Its own, in place of the config's, like the two sizes after it.
        attention: A `Block` in place of the usual one, and `mlp` likewise.
    """

    windowed: bool = False
    rope: bool = True
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    norms: Norms = "before"
    moe: bool = False
    latent: bool = False
    recurrent: bool = False
    shares_kv: bool = False
    head_dim: int | None = None
    num_key_value_heads: int | None = None
    intermediate_size: int | None = None
    attention: type | None = None
    mlp: type | None = None

    def __post_init__(self) -> None:
        for name in ("windowed", "rope", "moe", "latent", "recurrent", "shares_kv"):
            arguments.flag(name, getattr(self, name))
        for name in self.own_rope:
            object.__setattr__(self, name, arguments.number(name, getattr(self, name)))
        for name in self.own_sizes:
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name)))
        if self.recurrent and (self.windowed or self.latent or self.shares_kv):
            raise ValueError(
                "a recurrent layer has no keys, so it is not windowed, latent or shared"
            )
        if self.latent and (self.shares_kv or self.head_dim or self.num_key_value_heads):
            raise ValueError(
                "layers with latent attention have the config's heads, and their own keys"
            )
        if self.latent and self.windowed:
            raise ValueError("latent attention takes no sliding window")
        arguments.choice("norms", self.norms, get_args(Norms))
        for name in ("attention", "mlp"):
            if not isinstance(block := getattr(self, name), type | None):
                raise arguments.WrongType(
                    f"{name} must be a subclass of jaxllm.Block, not {arguments.brief(block)}"
                )

    @property
    def own_rope(self) -> dict[str, float]:
        """The fields of the config that it overrides."""
        own = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        return {name: value for name, value in own.items() if value is not None}

    @property
    def own_sizes(self) -> dict[str, int]:
        names = "head_dim", "num_key_value_heads", "intermediate_size"
        return {name: size for name in names if (size := getattr(self, name)) is not None}

    def as_dict(self) -> dict[str, Any]:
        values = {name: x for name, x in vars(self).items() if x != getattr(LayerSpec, name)}
        for role in values.keys() & {"attention", "mlp"}:
            if BLOCKS.get(name := values[role].__name__) is not values[role]:
                raise ValueError(
                    f"the block {name} can be saved only after jaxllm.register({name})"
                )
            values[role] = name
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        names = {role: values[role] for role in ("attention", "mlp") if role in values}
        for name in set(names.values()) - BLOCKS.keys():
            raise ValueError(
                f"the model has a block of its own, {name}; before loading it, import the code "
                "that passes that block to jaxllm.register"
            )
        return cls(**{**values, **{role: BLOCKS[name] for role, name in names.items()}})
