"""Euclidean norms over a tree that neither overflow nor underflow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.branching import when
from ctagd_optax.common.trees import Tree


class Norm(NamedTuple):
    """A norm as `scaled / scale`, which stays exact when the quotient would overflow."""

    scaled: jax.Array
    scale: jax.Array

    @property
    def value(self) -> jax.Array:
        return trees.saturate(self.scaled / self.scale)

    @property
    def is_finite(self) -> jax.Array:
        """Whether every entry of the tree was finite."""
        return jnp.isfinite(self.scaled)


def total(tree: Tree) -> jax.Array:
    """The sum of all entries."""
    dtype = trees.wide_dtype(tree)
    sums = (jnp.sum(leaf).astype(dtype) for leaf in jax.tree.leaves(tree))
    return sum(sums, start=jnp.zeros((), dtype))


def norm(tree: Tree) -> Norm:
    return _norm(lambda: trees.widen(tree))


def distance(left: Tree, right: Tree) -> jax.Array:
    return _norm(lambda: trees.minus(left, right)).value


def _norm(entries: Callable[[], Tree]) -> Norm:
    """Takes a function, since a tree computed outside the rare second pass would be stored."""

    def plain(tree: Tree) -> jax.Array:
        # XLA would merge leaf * leaf with Adam's own square of the gradient, and store it.
        return jnp.sqrt(abs(total(jax.tree.map(lambda leaf: leaf * -leaf, tree))))

    tree = entries()
    first = plain(tree)
    narrowest = min((leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)), default=4)
    exponent = jnp.finfo(f"float{8 * narrowest}").maxexp
    too_small = first < 2.0 ** (-exponent * 5 // 16)
    shift = trees.like(2.0 ** (exponent * 5 // 8), first)

    def rescaled(_: Norm) -> Norm:
        scale = jnp.where(too_small, shift, 1 / shift)
        return Norm(plain(trees.scale(scale, entries())), scale)

    return when(too_small | jnp.isinf(first), rescaled, Norm(first, jnp.ones_like(first)))
