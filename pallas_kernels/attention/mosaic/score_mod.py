"""Brings a traced function of the scores into a kernel.

What follows from the head and the function's arrays alone, such as `slopes[head]`, is worked out by
XLA, as tables with an entry for each head. The kernel runs the elementwise rest on tiles.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, Float32, Int32, Shaped

from pallas_kernels.attention.operands import AttentionConfig
from pallas_kernels.attention.score_mod import TracedScoreMod
from pallas_kernels.mosaic.softmax import LOG2_E

CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that they call
CAST = "convert_element_type"
_OF_NUMBERS = "add sub mul div neg abs sign max min square integer_pow eq ne lt le gt ge"
REWRITTEN: dict[str, Callable[..., Array]] = {
    "one_minus_square": lambda x: 1 - x * x,  # Mosaic lacks these three
    "add_any": lambda x, y: x + y,
    "stop_gradient": lambda x: x,
}
ELEMENTWISE = {  # what Mosaic can do, by the type of the first operand
    "float32": f"{_OF_NUMBERS} sqrt rsqrt exp exp2 log logistic sin cos tanh {' '.join(REWRITTEN)}",
    "int32": f"{_OF_NUMBERS} rem and or xor not shift_left shift_right_arithmetic",
    "bool": "eq ne and or xor not select_n",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelScoreMod:
    tables: list[Any]  # laid out as the kernel reads them. Truth values are integers.
    jaxpr: Any = dataclasses.field(metadata={"static": True})  # of score, query, key and tables

    @classmethod
    def of(cls, traced: TracedScoreMod, heads: int | Int32[Array, " heads"]) -> Self:
        """`heads` is their count, or their numbers."""
        before, within = _split(traced.jaxpr)

        def of_head(head: Int32[Array, ""]) -> list[Array]:
            found = jax.core.eval_jaxpr(before, [], *traced.arrays, 0.0, head, head, head)
            return [jnp.asarray(x, "int32" if x.dtype == jnp.bool_ else None) for x in found]

        numbers = jnp.arange(heads, dtype=jnp.int32) if isinstance(heads, int) else heads
        return cls(jax.vmap(of_head)(numbers), within)

    def with_derivatives(self) -> Self:
        """Its results are the new score, and its derivatives by the old and by `float_tables`."""
        return dataclasses.replace(self, jaxpr=_with_derivatives(self.jaxpr))

    @property
    def float_tables(self) -> list[Any]:
        return [table for table in self.tables if table.dtype == jnp.float32]

    def __call__(
        self,
        scores: Float32[Array, "rows block"],
        scale: Any,
        query: Int32[Array, "rows block"],
        key: Int32[Array, "rows block"],
        read: Callable[[Any], Shaped[Array, "rows block"]],
    ) -> list[Float32[Array, "rows block"]]:
        """Inside a kernel. The scores come unscaled. `read` gives each score's entry of a table."""
        entries = [
            read(table) != 0 if variable.aval.dtype == jnp.bool_ else read(table)
            for variable, table in zip(self.jaxpr.invars[3:], self.tables, strict=True)
        ]
        inputs = _Scaled(scores, scale), query, key, *entries
        return list(map(_multiplied, _on_tiles(self.jaxpr, inputs, scores.shape)))


def for_kernel(
    config: AttentionConfig,
    heads: int | Int32[Array, " heads"],
    lay_out: Callable[[Array], Array] = lambda table: table,
) -> AttentionConfig:
    mod = config.score_mod and jax.tree.map(lay_out, KernelScoreMod.of(config.score_mod, heads))
    return dataclasses.replace(config, score_mod=mod, alibi_slopes=None)


def score_mod_unsupported(traced: TracedScoreMod, backward: bool = False) -> str | None:
    """Why a kernel cannot run it, or its derivatives."""
    within = _split(traced.jaxpr).within
    for eqn in _flattened(_with_derivatives(within) if backward else within):
        name, avals = eqn.primitive.name, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        known = name in (CAST, *ELEMENTWISE.get(avals[0].dtype.name, "").split())
        scalars = all(not aval.shape and aval.dtype.name in ELEMENTWISE for aval in avals)
        if not (known and scalars and eqn.params.get("y", 1) > 0):  # y is an integer power
            types = ", ".join(aval.str_short() for aval in avals)
            subject = "the derivative of score_mod" if backward else "score_mod"
            return f"{subject} applies {name} ({types}) to a score or a slot, which they cannot"
    return None


class _Parts(NamedTuple):
    before: Any  # gives a head's entries of the tables
    within: Any  # the kernel


@functools.lru_cache(256)
def _split(jaxpr: Any) -> _Parts:
    score, _, query, key = jaxpr.invars[-4:]
    varying, before, within = {score, query, key}, [], []
    for eqn in jaxpr.eqns:
        if varying.isdisjoint(_variables(eqn.invars)):
            before.append(eqn)
        else:
            within.append(eqn)
            varying.update(eqn.outvars)
    used = _variables([*(atom for eqn in within for atom in eqn.invars), *jaxpr.outvars])
    tables = [variable for variable in dict.fromkeys(used) if variable not in varying]
    return _Parts(
        jaxpr.replace(eqns=before, outvars=tables),
        jaxpr.replace(eqns=within, invars=[score, query, key, *tables]),
    )


@functools.lru_cache(256)
def _with_derivatives(jaxpr: Any) -> Any:
    scalars = [jax.ShapeDtypeStruct((), variable.aval.dtype) for variable in jaxpr.invars]
    floats = [index for index, scalar in enumerate(scalars) if scalar.dtype == jnp.float32]
    both = jax.value_and_grad(lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *inputs)[0], floats)
    return jax.make_jaxpr(both)(*scalars).jaxpr


class _Scaled(NamedTuple):
    """A product that is put off, so that successive factors take one multiplication."""

    tile: Array
    factor: Any


def _multiplied(x: Array | _Scaled) -> Array:
    return x.tile * x.factor if isinstance(x, _Scaled) else x


def _times(x: Array | _Scaled, factor: float) -> _Scaled:
    return _Scaled(x.tile, x.factor * factor) if isinstance(x, _Scaled) else _Scaled(x, factor)


def _tanh(x: Array | _Scaled) -> Array:
    """The GPU's own has 11 bits, which a cap of 50 would turn into errors of 2% in the weights.
    A division takes more instructions than a root and a square do."""
    root = jax.lax.rsqrt(1 + jnp.exp2(_multiplied(_times(x, 2 * LOG2_E))))
    return root * root * -2 + 1


def _on_tiles(jaxpr: Any, inputs: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return jnp.full(shape, atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        given, name, last = list(map(read, eqn.invars)), eqn.primitive.name, eqn.invars[-1]
        inputs = list(map(_multiplied, given))
        if inner := _called(eqn):
            outputs = _on_tiles(inner, given, shape)
        elif name == "mul" and isinstance(last, Literal) and inputs[0].dtype == jnp.float32:
            outputs = [_times(given[0], float(last.val))]
        elif name == "tanh":
            outputs = [_tanh(given[0])]
        elif name in REWRITTEN:
            outputs = [REWRITTEN[name](*inputs)]
        elif name == "integer_pow" and eqn.params["y"] == 1:  # Mosaic lacks these three as well
            outputs = inputs
        elif name == "not" and inputs[0].dtype == jnp.bool_:
            outputs = [inputs[0] ^ True]
        elif name == CAST and eqn.params["new_dtype"] == jnp.bool_:
            outputs = [inputs[0] != 0]
        else:
            outputs = [eqn.primitive.bind(*inputs, **eqn.params)]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _called(eqn: Any) -> Any:
    """The jaxpr of a call, unless it closes over arrays."""
    closed = eqn.params.get(CALLS.get(eqn.primitive.name))
    return None if closed is None or closed.consts else closed.jaxpr


def _flattened(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield from _flattened(inner) if (inner := _called(eqn)) else [eqn]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
