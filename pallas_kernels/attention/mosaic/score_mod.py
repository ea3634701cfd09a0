"""A caller's function of the scores, as the Mosaic kernels take it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.attention.operands import AttentionConfig
from pallas_kernels.attention.score_mod import TracedScoreMod


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelScoreMod:
    tables: list[Any]  # what it knows of each head, laid out as the kernel reads it
    traced: TracedScoreMod = dataclasses.field(metadata={"static": True})

    def __call__(
        self,
        scores: Float[Array, "rows block"],
        scale: float | Float[Array, ""],
        slots: tuple[Int[Array, "rows block"], Int[Array, "rows block"]],
        read: Callable[[Any], Shaped[Array, "rows block"]],
    ) -> Float[Array, "rows block"]:
        """The scores come unscaled, and leave so. `read` gives each row's entry of a table."""
        return self.traced(scores * scale, *slots, list(map(read, self.tables))) * (1 / scale)


def for_kernel(
    config: AttentionConfig, heads: int, lay_out: Callable[[Array], Array] = lambda table: table
) -> AttentionConfig:
    if config.score_mod is None:
        return config
    traced = TracedScoreMod(config.score_mod)
    tables = list(map(lay_out, traced.tables(heads)))
    return dataclasses.replace(config, score_mod=KernelScoreMod(tables, traced))
