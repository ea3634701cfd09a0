"""Brings a caller's function of the scores into a kernel.

The function is traced on scalars. What follows from the head alone, such as `slopes[head]`, is
worked out by XLA for every head. The rest is elementwise, and the kernel runs it on whole tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, Float32, Int32, Shaped

# (score, head, query, key) -> score
type ScoreMod = Callable[[Array, Array, Array, Array], Array]

CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that they call
CAST = "convert_element_type"
_OF_NUMBERS = "add sub mul div neg abs sign max min square integer_pow eq ne lt le gt ge"
ELEMENTWISE = {  # what Mosaic can do, by the type of the first operand
    "float32": f"{_OF_NUMBERS} sqrt rsqrt exp exp2 log logistic tanh sin cos",
    "int32": f"{_OF_NUMBERS} rem and or xor not shift_left shift_right_arithmetic",
    "bool": "eq ne and or xor not select_n",
}


def checked_score_mod(function: Any) -> jax.tree_util.Partial | None:
    """As a pytree, so that the arrays that a `Partial` holds can change without compiling."""
    if function is None:
        return None
    if not callable(function):
        raise TypeError(f"score_mod must be a function, not {function!r}")
    if not isinstance(function, jax.tree_util.Partial):
        function = jax.tree_util.Partial(function)
    if (shape := TracedScoreMod(function).jaxpr.outvars[0].aval.shape) != ():
        raise ValueError(f"score_mod must be elementwise, but it makes {shape} of one score")
    return function


class TracedScoreMod:
    def __init__(self, function: ScoreMod) -> None:
        def in_float32(*arguments: Array) -> Array:
            return jnp.asarray(function(*arguments), jnp.float32)

        scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", *["int32"] * 3)]
        closed = jax.make_jaxpr(in_float32)(*scalars)
        self.jaxpr: Any = closed.jaxpr
        self._consts = closed.consts
        score, _, query, key = self.jaxpr.invars
        self._inputs, self._in_kernel, self._before = [score, query, key], list[Any](), list[Any]()
        varying = set(self._inputs)
        for eqn in self.jaxpr.eqns:
            if varying.isdisjoint(_variables(eqn.invars)):
                self._before.append(eqn)
            else:
                self._in_kernel.append(eqn)
                varying.update(eqn.outvars)
        used = [*(atom for eqn in self._in_kernel for atom in eqn.invars), *self.jaxpr.outvars]
        self._of_head = [var for var in dict.fromkeys(_variables(used)) if var not in varying]

    def unsupported(self) -> str | None:
        """Why a Mosaic kernel cannot run it."""
        for eqn in _flattened(self._in_kernel):
            name, avals = eqn.primitive.name, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
            known = name in (CAST, *ELEMENTWISE.get(avals[0].dtype.name, "").split())
            scalars = all(not aval.shape and aval.dtype.name in ELEMENTWISE for aval in avals)
            if not (known and scalars and eqn.params.get("y", 2) > 1):  # y is an integer power
                types = ", ".join(aval.str_short() for aval in avals)
                return f"score_mod applies {name} ({types}) to a score or a slot, which they cannot"
        return None

    def tables(self, heads: int) -> list[Shaped[Array, " heads"]]:
        """What the kernel needs to know of each head. Truth values become integers."""
        before = self.jaxpr.replace(eqns=self._before, outvars=self._of_head, effects=frozenset())

        def of_head(head: Int32[Array, ""]) -> list[Array]:
            found = jax.core.eval_jaxpr(before, self._consts, jnp.float32(0), head, head, head)
            return [
                jnp.asarray(x, "int32" if jnp.result_type(x) == jnp.bool_ else None) for x in found
            ]

        return jax.vmap(of_head)(jnp.arange(heads, dtype=jnp.int32))

    def __call__(
        self,
        scores: Float32[Array, "rows block"],
        query: Int32[Array, "rows block"],
        key: Int32[Array, "rows block"],
        of_head: Sequence[Shaped[Array, "rows block"]],
    ) -> Float32[Array, "rows block"]:
        """Inside a kernel. `of_head` has each row's entries of the `tables`."""
        values = dict(zip(self._inputs, (scores, query, key), strict=True))
        for var, value in zip(self._of_head, of_head, strict=True):
            values[var] = value != 0 if var.aval.dtype == jnp.bool_ else value
        return _on_tiles(self._in_kernel, values, self.jaxpr.outvars, scores.shape)[0]


def _on_tiles(
    eqns: Sequence[Any], values: dict[Any, Array], results: Sequence[Any], shape: tuple[int, ...]
) -> list[Array]:
    def read(atom: Any) -> Array:
        dtype = atom.aval.dtype
        return jnp.full(shape, atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for eqn in eqns:
        inputs, name = list(map(read, eqn.invars)), eqn.primitive.name
        if inner := _called(eqn):
            own = dict(zip(inner.invars, inputs, strict=True))
            outputs = _on_tiles(inner.eqns, own, inner.outvars, shape)
        elif name == "tanh":  # the GPU's own has only 11 bits
            outputs = [1 - 2 / (1 + jnp.exp(2 * inputs[0]))]
        elif name == "not" and inputs[0].dtype == jnp.bool_:  # Mosaic lacks these two
            outputs = [inputs[0] ^ True]
        elif name == CAST and eqn.params["new_dtype"] == jnp.bool_:
            outputs = [inputs[0] != 0]
        else:
            outputs = [eqn.primitive.bind(*inputs, **eqn.params)]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, results))


def _called(eqn: Any) -> Any:
    """The jaxpr of a call, unless it closes over arrays."""
    closed = eqn.params.get(CALLS.get(eqn.primitive.name))
    return None if closed is None or closed.consts else closed.jaxpr


def _flattened(eqns: Sequence[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield from _flattened(inner.eqns) if (inner := _called(eqn)) else [eqn]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
