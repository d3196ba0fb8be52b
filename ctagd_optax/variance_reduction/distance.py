"""Finding the rate from the run itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree

SHORTEST, FIRST_SHARE = 1e-6, 2e-3  # The first distance: at least, and of the weights' RMS.
SHARE, LARGEST_GROWTH = 0.5, 10.0  # Of the bound; and per update.
# A leaf whose gradient reaches few of its weights has few steps for each, and takes a larger share.
SPARSE, LARGEST_SHARE = 0.25, 2.0
# Noise hides much of the distance. So up to a rate that networks bear, a leaf may take a multiple
# of its own bound: a new head then gets ahead of a pretrained body.
USUAL_SHARE, QUICK_START, WARM_UP = 0.05, 4.0, 1.15


class Distance(NamedTuple):
    """For a convex loss, Σ η⟨g, x₁ − x⟩ / ‖Σ η·g‖₁ is a lower bound on ‖x₁ − x*‖∞.

    That is D-Adaptation's bound (arXiv 2301.07733), taken per entry as in Prodigy (2306.06101).
    """

    values: jax.Array  # Per leaf, from the largest such bounds so far.
    descents: jax.Array  # Per leaf, the numerator.
    weight_size: jax.Array  # The RMS of the first weights that have a gradient.
    origin: Tree  # x₁.
    gradient_sum: Tree

    @classmethod
    def start(cls, params: Tree) -> "Distance":
        leaves, dtype = max(len(jax.tree.leaves(params)), 1), trees.wide_dtype(params)
        values, descents = (jnp.full(leaves, x, dtype) for x in (SHORTEST, 0))
        buffers = trees.new_buffer(params), trees.new_buffer(params)
        return cls(values, descents, jnp.zeros((), dtype), *buffers)

    def after(self, grads: Tree, point: Tree, rate: jax.Array, is_early: jax.Array) -> "Distance":
        """Layers under a head of zeros have no gradient at first, so early ones count anew."""
        total = settled(trees.each(_added, self.gradient_sum, grads, given=rate))
        sums = norms.sums_by_leaf(_terms, grads, point, self.origin, total)
        descents, lengths = trees.saturate(self.descents + rate * sums[0]), sums[1]
        square, entries = sums[2].sum(), sums[3].sum()
        size = jnp.where(is_early, norms.root(square / jnp.maximum(entries, 1)), 0)
        size = jnp.maximum(self.weight_size, size)

        sizes = jnp.array([float(leaf.size) for leaf in jax.tree.leaves(grads)] or [0], size.dtype)
        density = jnp.where(sums[3] > 0, sums[3] / sizes, 1)
        share = jnp.clip(SHARE * jnp.sqrt(SPARSE / density), SHARE, LARGEST_SHARE)
        proven = share * _bound(descents.sum(), lengths.sum())
        quick = jnp.minimum(QUICK_START * _bound(descents, lengths), USUAL_SHARE * size)
        values = jnp.maximum(self.values, jnp.where(is_early, FIRST_SHARE * size, 0))
        for wanted, growth in ((proven, LARGEST_GROWTH), (quick, WARM_UP)):
            values = jnp.maximum(values, jnp.minimum(wanted, growth * self.values))
        return Distance(values, descents, size, self.origin, total)

    def backed_off(self, flag: jax.Array) -> "Distance":
        values = jnp.where(flag, self.values / 4, self.values)
        return self._replace(values=values, descents=jnp.where(flag, 0, self.descents))


def _added(total: jax.Array, grad: jax.Array, rate: jax.Array) -> jax.Array:
    return total + rate * grad


def _terms(grad: jax.Array, x: jax.Array, origin: jax.Array, total: jax.Array) -> list[jax.Array]:
    descent, square = (jnp.where(grad != 0, term, 0) for term in (grad * (origin - x), x**2))
    return [descent, abs(total), square, trees.like(grad != 0, grad)]


def _bound(descent: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.nan_to_num(jnp.where(length > 0, descent / length, 0))
