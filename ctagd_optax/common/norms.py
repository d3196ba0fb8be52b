"""Sums over a whole tree, and Euclidean norms that neither overflow nor underflow.

Each takes trees of one structure and a function of their entries, not a computed tree, so that
small leaves are joined before any arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like

Entries = Callable[..., jax.Array]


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


def sum_of(term: Entries, *operands: Tree) -> jax.Array:
    return _reduce(jnp.sum, term, operands)


def finite_sum_of(term: Entries, *operands: Tree) -> jax.Array:
    """`sum_of` without what is not finite, as frozen weights may be: an entry, or a whole matrix.

    On a CPU, XLA stores terms that pass through a `where`. Only a vector, which may be many leaves
    joined, is worth that.
    """

    def finite(*leaves: jax.Array) -> jax.Array:
        terms = term(*leaves)
        terms = terms if terms.ndim == 1 else terms.sum()
        return jnp.where(jnp.isfinite(terms), terms, 0)

    return trees.saturate(sum_of(finite, *operands))


def largest(term: Entries, *operands: Tree) -> jax.Array:
    """Of the absolute values, or 0 if there are none."""
    return _reduce(lambda leaf: jnp.max(abs(leaf), initial=0), term, operands)


def norm_of(term: Entries, *operands: Tree) -> Norm:
    """Scales by a power of two, which rounds nothing."""
    top = jax.lax.stop_gradient(largest(term, *operands))
    narrowest = min((trees.wide_dtype(x).itemsize for x in jax.tree.leaves(operands)), default=4)
    limit = jnp.finfo(f"float{8 * narrowest}").maxexp - 8
    scale = jnp.ldexp(jnp.ones_like(top), -jnp.clip(jnp.frexp(top)[1], -limit, limit))

    def square(*leaves: jax.Array) -> jax.Array:
        entries = term(*leaves)
        return jnp.square(like(scale, entries) * entries)

    return Norm(jnp.sqrt(sum_of(square, *operands)), scale)


def norm(tree: Tree) -> Norm:
    return norm_of(lambda leaf: leaf, tree)


def distance(left: Tree, right: Tree) -> jax.Array:
    return norm_of(lambda a, b: trees.saturate(a - like(b, a)), left, right).value


def rough_norm(tree: Tree) -> jax.Array:
    """In one pass, so in float32 it is right only from 10⁻¹⁹ to 10¹⁹."""
    return trees.saturate(jnp.sqrt(sum_of(jnp.square, tree)))


def rough_distance(left: Tree, right: Tree) -> jax.Array:
    return trees.saturate(jnp.sqrt(sum_of(lambda a, b: jnp.square(a - like(b, a)), left, right)))


def all_finite(tree: Tree) -> jax.Array:
    return sum_of(lambda leaf: leaf - leaf, tree) == 0


def mixed_rms(old: jax.Array, size: jax.Array, share: jax.Array) -> jax.Array:
    """A running root mean square, without the squares."""
    return trees.saturate(jnp.hypot(jnp.sqrt(1 - share) * old, jnp.sqrt(share) * like(size, old)))


def _reduce(reduction: Entries, term: Entries, operands: tuple[Tree, ...]) -> jax.Array:
    dtype = trees.wide_dtype(operands)
    parts = [reduction(term(*leaves)).astype(dtype) for leaves in trees.packed(*operands)]
    return reduction(jnp.stack(parts)) if parts else jnp.zeros((), dtype)
