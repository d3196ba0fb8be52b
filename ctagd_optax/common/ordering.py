"""Letting XLA overwrite large buffers in place on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import SMALL_LEAF, Tree


def settled(tree: Tree) -> Tree:
    """`tree`, with all of it computed and stored before any of it is used.

    On a CPU each result has a kernel of its own, which recomputes other results from the old
    buffers, and XLA copies every buffer whose reads it cannot order before its overwrite. A loop
    that never runs gives it that order. An accelerator joins the kernels instead, and gets none.
    """
    leaves, structure = jax.tree.flatten(tree)
    if all(leaf.size < SMALL_LEAF for leaf in leaves):
        return tree
    return jax.tree.unflatten(structure, _settled(leaves))


@jax.custom_jvp
def _settled(leaves: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.platform_dependent(leaves, cpu=_through_a_loop, default=list)


@_settled.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return primals[0], tangents[0]


def _through_a_loop(leaves: list[jax.Array]) -> list[jax.Array]:
    never = jax.lax.optimization_barrier(jnp.array(False))
    return jax.lax.while_loop(lambda _: never, lambda old: list(map(_changed, old)), leaves)


def _changed(leaf: jax.Array) -> jax.Array:
    """XLA takes out of a loop what the loop leaves as it is."""
    return ~leaf if leaf.dtype == bool else -leaf
