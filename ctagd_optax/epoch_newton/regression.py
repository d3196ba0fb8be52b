"""A weighted regression of each coordinate's gradient on its value, in Welford's running form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like


class Regression(NamedTuple):
    """The moments are cleared by the next epoch's first gradient, so `curvature` can read them."""

    centroid: Tree  # θ̄.
    gradient: Tree  # ḡ.
    covariance: Tree
    variance: Tree
    total_weight: jax.Array  # 0 until the epoch has had a usable gradient.

    @classmethod
    def start(cls, params: Tree) -> "Regression":
        buffers = [trees.new_buffer(params) for _ in range(4)]
        return cls._make([*buffers, jnp.zeros((), trees.wide_dtype(params))])

    def share(self, weight: jax.Array) -> jax.Array:
        return jnp.where(weight > 0, weight / (self.total_weight + weight), 0)

    def observe(self, grads: Tree, params: Tree, weight: jax.Array) -> "Regression":
        """With a `weight` of 0 it changes nothing, if `grads` is finite."""
        share = self.share(weight)
        centroid = trees.approach(self.centroid, params, share)
        gradient = trees.blend(self.gradient, grads, share)
        offset = jax.tree.map(jnp.nan_to_num, trees.minus(centroid, params))
        surprise = jax.tree.map(trees.saturate, trees.minus(gradient, grads))

        def moment(old: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
            s = like(share, old)
            return jnp.where(s < 1, trees.saturate((1 - s) * old + s / (1 - s) * left * right), 0)

        return Regression(
            centroid=centroid,
            gradient=gradient,
            covariance=jax.tree.map(moment, self.covariance, offset, surprise),
            variance=jax.tree.map(moment, self.variance, offset, offset),
            total_weight=self.total_weight + weight,
        )

    def curvature(self, trust_radius: jax.Array) -> Tree:
        """Ĥ = max(cov / var, |ḡ| / (trust_radius·√var)), and 0 where var is 0."""

        def estimate(gradient: jax.Array, covariance: jax.Array, variance: jax.Array) -> jax.Array:
            has_moved = variance > 0
            variance = jnp.where(has_moved, variance, 1)
            radius = like(trust_radius, variance) * jnp.sqrt(variance)
            slope = jnp.maximum(covariance / variance, abs(gradient) / radius)
            return jnp.where(has_moved, trees.saturate(slope), 0)

        return jax.tree.map(estimate, self.gradient, self.covariance, self.variance)

    def newton_step(self, newton_rate: jax.Array, trust_radius: jax.Array) -> Tree:
        """−η₂·ḡ/Ĥ, and none where Ĥ is 0."""

        def move(gradient: jax.Array, curvature: jax.Array) -> jax.Array:
            step = -like(newton_rate, gradient) * (gradient / curvature)
            return jnp.where((curvature > 0) & (newton_rate > 0), step, 0)

        return jax.tree.map(move, self.gradient, self.curvature(trust_radius))
