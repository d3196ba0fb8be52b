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
    sums = [jnp.sum(leaf).astype(dtype) for leaf in trees.fold_small_leaves(jnp.add, tree)]
    return jnp.sum(jnp.stack(sums)) if sums else jnp.zeros((), dtype)


def leaf_norms(tree: Tree) -> jax.Array:
    """One norm per leaf, held at the largest float; a single 0 for an empty tree."""
    dtype = trees.wide_dtype(tree)
    squares = [jnp.sum(leaf * leaf).astype(dtype) for leaf in jax.tree.leaves(tree)]
    return trees.saturate(jnp.sqrt(jnp.stack(squares or [jnp.zeros((), dtype)])))


def shares_within(lengths: jax.Array, limits: jax.Array) -> jax.Array:
    """The factors, at most 1, that hold each length to its limit."""
    return jnp.where(lengths > limits, limits / lengths, 1)


def norm(tree: Tree) -> Norm:
    return _norm(lambda: trees.widen(tree), _one_pass)


def norm_beside_base(grads: Tree) -> Norm:
    """A little slower, but XLA cannot merge it with Adam's square of `grads`, and store that."""
    return _norm(
        lambda: trees.widen(grads),
        lambda tree: jnp.sqrt(abs(total(jax.tree.map(lambda leaf: leaf * -leaf, tree)))),
    )


def distance(left: Tree, right: Tree) -> jax.Array:
    return _norm(lambda: trees.minus(left, right), _one_pass).value


def logged_distance(left: Tree, right: Tree) -> jax.Array:
    """For diagnostics: always one pass, so in float32 it is right only from 10⁻¹⁹ to 10¹⁹."""
    return trees.saturate(_one_pass(trees.minus(left, right)))


def _one_pass(tree: Tree) -> jax.Array:
    return jnp.sqrt(total(jax.tree.map(lambda leaf: leaf * leaf, tree)))


def _norm(entries: Callable[[], Tree], plain: Callable[[Tree], jax.Array]) -> Norm:
    """Takes a function, since a tree computed outside the rare second pass would be stored."""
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
