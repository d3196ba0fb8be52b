"""CT-AGD's sums over an epoch: the mean secant curvature and the mean gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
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
        moves = trees.minus(params, self.previous_params)
        masks = jax.tree.map(lambda d: is_finite & self.is_open & (abs(d) > like(eps, d)), moves)

        def add_weight(old: jax.Array, mask: jax.Array) -> jax.Array:
            return jnp.where(self.is_open, old, 0) + jnp.where(mask, like(t, old), 0)

        def add_secant(
            old: jax.Array, weight: jax.Array, mask: jax.Array, change: jax.Array, move: jax.Array
        ) -> jax.Array:
            secant = trees.saturate(like(change, old) / move)
            new = trees.blend(old, secant, like(t, old) / (weight + like(eps, old)))
            return jnp.where(mask, new, jnp.where(self.is_open, old, 0))

        weight = jax.tree.map(add_weight, self.weight, masks)
        changes = trees.minus(grads, self.previous_gradient)
        total_weight = jnp.where(self.is_open, self.total_weight, 0) + t
        share = jnp.where(self.is_open & averages, t / jnp.maximum(total_weight, 1), 1)
        return self._replace(
            curvature=jax.tree.map(add_secant, self.curvature, weight, masks, changes, moves),
            weight=weight,
            gradient=trees.where(
                is_finite, trees.blend(self.gradient, grads, share), self.gradient
            ),
            total_weight=jnp.where(is_finite, total_weight, self.total_weight),
            is_open=self.is_open | is_finite,
        )

    def start_secant(
        self, grads: Tree, params: Tree, flag: jax.Array, is_open: jax.Array
    ) -> "SecantSums":
        return self._replace(
            previous_params=trees.where(flag, params, self.previous_params),
            previous_gradient=trees.where(flag, grads, self.previous_gradient),
            is_open=is_open,
        )
