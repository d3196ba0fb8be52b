"""CT-AGD's sums over an epoch: the mean secant curvature and the mean gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like


class SecantSums(NamedTuple):
    """The sums as running means, which cannot overflow in a long epoch.

    They are cleared by the next epoch's first update, so `curvature` can still read them.
    """

    curvature: Tree  # Σ t·m·h / (Σ t·m + ε), not yet clipped.
    weight: Tree  # Σ t·m.
    gradient: Tree  # g̃.
    previous_params: Tree
    previous_gradient: Tree
    total_weight: jax.Array  # Σ t over the epoch's finite gradients.
    is_open: jax.Array  # Whether this epoch has had a finite gradient.

    @classmethod
    def start(cls, params: Tree) -> "SecantSums":
        buffers = [trees.new_buffer(params) for _ in range(5)]
        total_weight = jnp.zeros((), trees.wide_dtype(params))
        return cls._make([*buffers, total_weight, jnp.array(False)])

    def observe(
        self,
        grads: Tree,
        params: Tree,
        is_finite: jax.Array,
        t: jax.Array,
        eps: jax.Array,
        averages: bool,
    ) -> "SecantSums":
        """Adds step t's gradient, and its secant h = (g_t − g_{t−1}) / Δ where m = |Δ| > ε."""
        given = self.is_open, is_finite, t, eps
        moves = trees.minus(params, self.previous_params)
        weight = settled(trees.each(_weight, self.weight, moves, given=given))
        changes = trees.minus(grads, self.previous_gradient)
        curvature = trees.each(_mean_secant, self.curvature, weight, changes, moves, given=given)

        total_weight = jnp.where(self.is_open, self.total_weight, 0) + t
        share = jnp.where(self.is_open & averages, t / jnp.maximum(total_weight, 1), 1)
        gradient = trees.where(is_finite, trees.blend(self.gradient, grads, share), self.gradient)
        curvature, gradient, is_finite = settled((curvature, gradient, is_finite))

        previous = self.previous_params, self.previous_gradient
        curvature, previous = settled(
            (curvature, trees.where(is_finite, (params, grads), previous))
        )
        total_weight = jnp.where(is_finite, total_weight, self.total_weight)
        is_open = self.is_open | is_finite
        return SecantSums(
            curvature, weight, gradient, previous[0], previous[1], total_weight, is_open
        )


def _weight(old: jax.Array, move: jax.Array, given: Any) -> jax.Array:
    is_open, is_finite, t, eps = given
    return jnp.where(is_open, old + jnp.where(is_finite & (abs(move) > eps), t, 0), 0)


def _mean_secant(
    old: jax.Array, weight: jax.Array, change: jax.Array, move: jax.Array, given: Any
) -> jax.Array:
    is_open, is_finite, t, eps = given
    new = trees.blend(old, trees.saturate(like(change, old) / move), t / (weight + eps))
    return jnp.where(is_open, jnp.where(is_finite & (abs(move) > eps), new, old), 0)
