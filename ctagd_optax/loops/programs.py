"""Compiling a closure afresh, without paying for it twice.

`jit` knows a function by its identity, and so would miss a change in what it closes over. Here a
function is traced on every call, and known by the program that results.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from ctagd_optax.common.trees import Tree


@dataclasses.dataclass(frozen=True)
class _Program:
    text: str
    run: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _first_like(program: _Program) -> _Program:
    return program


def traced(function: Callable[..., Tree], *example: Tree) -> tuple[Callable[..., Tree], Tree]:
    """`function`, traced once for arguments like these, and the shapes of its result.

    Unlike `jit`, this leaves the arrays that it closes over for an outer trace to find.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    structure: Any = jax.tree.structure(shapes)
    run = jaxpr_as_fun(closed)
    return lambda *arguments: structure.unflatten(run(*jax.tree.leaves(arguments))), shapes


def compiled(function: Callable[[Tree, Any], Tree], carry: Tree, bound: Any) -> Callable[..., Tree]:
    """`function`, from a carry and a scalar to the next carry, in the old one's memory."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(carry, bound)
    jaxpr = closed.jaxpr
    # The arrays that it closes over become arguments, so other data share the program.
    data = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in closed.consts]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in data)

    @functools.partial(jax.jit, donate_argnums=() if is_traced else 1)
    def run(data: list[Any], leaves: list[Any], bound: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, data, *leaves, bound)

    if not is_traced:
        text = run.lower(data, jax.tree.leaves(carry), bound).as_text()
        if "callback" not in text:  # The text does not say which Python function is called.
            run = _first_like(_Program(text, run)).run
    structure: Any = jax.tree.structure(shapes)
    return lambda carry, bound: structure.unflatten(run(data, jax.tree.leaves(carry), bound))
