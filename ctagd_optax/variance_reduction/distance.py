"""Finding the rate from the run itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common import norms, trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree

SHORTEST, FIRST_SHARE = 1e-6, 2e-3  # The first distance: at least, and of the weights' RMS.
SHARE, LARGEST_GROWTH = 0.5, 10.0  # Of the bound; and per update.
SPARSE = 0.1  # A weight that fewer gradients reach has few steps, and takes up to the whole bound.
# Noise hides much of the distance. So up to a rate that networks bear, a hint of it will do.
USUAL_SHARE, HINT, WARM_UP = 0.04, 8.0, 1.15


class Distance(NamedTuple):
    """For a convex loss, Σ η⟨g, x₁ − x⟩ / ‖Σ η·g‖₁ is a lower bound on ‖x₁ − x*‖∞.

    That is D-Adaptation's bound (arXiv 2301.07733), taken per entry as in Prodigy (2306.06101).
    """

    value: jax.Array  # From the largest such bound so far.
    weight_size: jax.Array  # The RMS of the first weights that have a gradient.
    descent: jax.Array  # The numerator.
    origin: Tree  # x₁.
    gradient_sum: Tree

    @classmethod
    def start(cls, params: Tree) -> "Distance":
        scalars = (jnp.array(x, trees.wide_dtype(params)) for x in (SHORTEST, 0, 0))
        return cls._make([*scalars, trees.new_buffer(params), trees.new_buffer(params)])

    def after(self, grads: Tree, point: Tree, rate: jax.Array, is_early: jax.Array) -> "Distance":
        """Layers under a head of zeros have no gradient at first, so early ones count anew."""

        def terms(
            g: jax.Array, x: jax.Array, origin: jax.Array, total: jax.Array
        ) -> list[jax.Array]:
            descent, square = (jnp.where(g != 0, term, 0) for term in (g * (origin - x), x**2))
            return [descent, abs(total), square, g != 0]

        total = settled(jax.tree.map(jnp.add, self.gradient_sum, trees.scale(rate, grads)))
        descent, length, square, entries = norms.sum_of(terms, grads, point, self.origin, total)
        size = jnp.where(is_early, norms.root(square / jnp.maximum(entries, 1)), 0)
        size, descent = jnp.maximum(self.weight_size, size), self.descent + rate * descent
        bound = jnp.nan_to_num(jnp.where(length > 0, descent / length, 0))

        density = entries / float(max(optax.tree.size(grads), 1))
        share = jnp.clip(SHARE * jnp.sqrt(SPARSE / density), SHARE, 1)
        proven = jnp.minimum(share * bound, LARGEST_GROWTH * self.value)
        hinted = jnp.minimum(jnp.minimum(HINT * bound, WARM_UP * self.value), USUAL_SHARE * size)
        first = jnp.where(is_early, FIRST_SHARE * size, 0)
        value = jnp.stack([self.value, proven, hinted, first]).max()
        return Distance(value, size, trees.saturate(descent), self.origin, total)

    def backed_off(self, flag: jax.Array) -> "Distance":
        value, descent = (
            jnp.where(flag, self.value / 4, self.value),
            jnp.where(flag, 0, self.descent),
        )
        return self._replace(value=value, descent=descent)
