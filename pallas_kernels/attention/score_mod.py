"""All that changes a score, as one traced function: the soft cap, ALiBi, and the caller's own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.tree_util import Partial
from jaxtyping import Array, Float32, Int32

# (score, head, query, key) -> score
type ScoreMod = Callable[[Array, Array, Array, Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedScoreMod:
    """It is traced on scalars. Its leaves are the arrays that it holds or closes over, so they
    change without compiling, and have gradients."""

    arrays: list[Array]
    jaxpr: Any = dataclasses.field(metadata={"static": True})  # of the arrays, then as a `ScoreMod`

    @classmethod
    def of(
        cls, cap: float | None, slopes: Float32[Array, " q_heads"] | None, own: Any
    ) -> Self | None:
        if cap is None and slopes is None and own is None:
            return None
        if not (own is None or callable(own)):
            raise TypeError(f"score_mod must be a function, not {own!r}")
        held = slopes, own if isinstance(own, Partial | None) else Partial(own)
        scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", *["int32"] * 3)]
        traced = jax.make_jaxpr(_in_turn, static_argnums=0)(cap, *held, *scalars)
        if shape := traced.out_avals[0].shape:
            raise ValueError(f"score_mod must be elementwise, but it makes {shape} of one score")
        return cls([*traced.consts, *jax.tree.leaves(held)], _without_consts(traced.jaxpr))

    def __call__(
        self,
        score: Float32[Array, "*shape"],
        head: Int32[Array, "*#shape"],
        query: Int32[Array, "*#shape"],
        key: Int32[Array, "*#shape"],
    ) -> Float32[Array, "*shape"]:
        def one(*scalars: Array) -> Array:
            return jax.core.eval_jaxpr(self.jaxpr, [], *self.arrays, *scalars)[0]

        return jnp.vectorize(one)(score, head, query, key)

    @property
    def reads_only_the_score(self) -> bool:
        used = [*self.jaxpr.outvars, *(atom for eqn in self.jaxpr.eqns for atom in eqn.invars)]
        return not (self.arrays or any(x is y for x in used for y in self.jaxpr.invars[-3:]))


def _in_turn(
    cap: float | None,
    slopes: Float32[Array, " q_heads"] | None,
    own: ScoreMod | None,
    score: Float32[Array, ""],
    head: Int32[Array, ""],
    query: Int32[Array, ""],
    key: Int32[Array, ""],
) -> Float32[Array, ""]:
    if cap is not None:
        score = cap * jnp.tanh(score * (1 / cap))
    if slopes is not None:
        score -= slopes[head] * jnp.abs((query - key).astype(jnp.float32))
    if own is None:
        return score
    if jnp.result_type(score := own(score, head, query, key)) == jnp.bool_:
        raise TypeError("score_mod returns a mask; return jnp.where(mask, score, -jnp.inf) instead")
    return jnp.asarray(score, jnp.float32)


@functools.lru_cache(256)  # JAX tells jaxprs apart by identity
def _without_consts(jaxpr: Any) -> Any:
    invars = [*jaxpr.constvars, *jaxpr.invars]
    return Jaxpr(
        [], invars, jaxpr.outvars, jaxpr.eqns, debug_info=jaxpr.debug_info.with_unknown_names()
    )
