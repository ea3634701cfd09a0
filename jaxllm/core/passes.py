"""A sum over a traced number of passes, whose gradient needs the memory of only one."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

type _Run = Callable[[list[Array], Int[Array, ""]], list[Array]]


def sum_of_passes[T](run: Callable[[Int[Array, ""]], T], count: Int[Array, ""]) -> T:
    """The sum of `run(index)` for each index below `count`. Gradients reach what it closes over.

    The backward pass runs each pass again. But the gradient of a sum that is one number is known
    but for a factor, so each pass then takes its share at once, and runs only once.
    """
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(count)
    closed_run = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    sums = _summed(closed_run, list(closed.consts), count)
    return jax.tree.unflatten(jax.tree.structure(shapes), sums)


def _loop[T](run: Callable[[Int[Array, ""]], T], count: Int[Array, ""]) -> T:
    run = jax.jit(run)  # so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, run.eval_shape(count))
    return lax.fori_loop(0, count, lambda i, sums: jax.tree.map(operator.add, sums, run(i)), zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(run: _Run, inputs: list[Array], count: Int[Array, ""]) -> list[Array]:
    return _loop(functools.partial(run, inputs), count)


def _forward(run: _Run, primals: list[Any], counted: Any) -> tuple[list[Array], Any]:
    inputs, count = [primal.value for primal in primals], counted.value
    varied = {index: primal.value for index, primal in enumerate(primals) if primal.perturbed}
    if [x.shape for x in jax.eval_shape(run, inputs, count)] != [()]:
        return _summed(run, inputs, count), (inputs, count, varied)
    both = jax.value_and_grad(lambda varied, index: run(_with(inputs, varied), index)[0])
    total, gradients = _loop(functools.partial(both, varied), count)
    return [total], ([None] * len(inputs), None, gradients)


def _backward(run: _Run, saved: Any, cotangents: Sequence[Any]) -> tuple[list[Any], None]:
    inputs, count, varied = saved
    given = {index: x for index, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

    def pulled(index: Int[Array, ""]) -> dict[int, Array]:
        def outputs(varied: dict[int, Array]) -> dict[int, Array]:
            found = run(_with(inputs, varied), index)
            return {which: found[which] for which in given}

        return jax.vjp(outputs, varied)[1](given)[0]

    if not given:
        gradients = {}
    elif count is None:
        gradients = jax.tree.map(lambda x: (x * given[0]).astype(x.dtype), varied)
    else:
        gradients = _loop(pulled, count)
    return _with([None] * len(inputs), gradients), None


def _with(values: list[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(index, value) for index, value in enumerate(values)]


_summed.defvjp(_forward, _backward, symbolic_zeros=True)
