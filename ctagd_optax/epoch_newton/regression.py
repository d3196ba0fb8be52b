"""A weighted regression of each coordinate's gradient on its value, in Welford's running form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like


class Regression(NamedTuple):
    """The moments are cleared by the next epoch's first gradient, so `curvature` can read them."""

    centroid: Tree  # θ̄; between two epochs, it holds the moves instead.
    gradient: Tree  # ḡ.
    covariance: Tree
    variance: Tree
    total_weight: jax.Array  # 0 until the epoch has had a finite gradient.

    @classmethod
    def start(cls, params: Tree) -> "Regression":
        return cls(
            centroid=trees.new_buffer(params),
            gradient=trees.new_buffer(params),
            covariance=trees.new_buffer(params),
            variance=trees.new_buffer(params),
            total_weight=jnp.zeros((), trees.wide_dtype(params)),
        )

    def share(self, weight: jax.Array) -> jax.Array:
        return weight / (self.total_weight + weight)

    def add(
        self, order: InOrder, flag: jax.Array, grads: Tree, params: Tree, weight: jax.Array
    ) -> "Regression":
        is_first = self.total_weight == 0
        share = self.share(weight)

        def moment(old: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
            s = like(share, old)
            return jnp.where(is_first, 0, trees.saturate((1 - s) * (old + s * left * right)))

        def moments(old: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            offset = trees.minus(self.centroid, params)
            surprise = jax.tree.map(trees.saturate, trees.minus(self.gradient, grads))
            return (
                jax.tree.map(moment, old[0], offset, surprise),
                jax.tree.map(moment, old[1], offset, offset),
            )

        def centre(old: jax.Array, param: jax.Array) -> jax.Array:
            # In this form a weight that never moves is its own centroid, to the last bit.
            param = like(param, old)
            return jnp.where(is_first, param, old + like(share, old) * (param - old))

        covariance, variance = order.when(flag, moments, (self.covariance, self.variance))
        centroid, gradient = order.when(
            flag,
            lambda old: (jax.tree.map(centre, old[0], params), trees.blend(old[1], grads, share)),
            (self.centroid, self.gradient),
        )
        total_weight = self.total_weight + jnp.where(flag, weight, 0)
        return Regression(centroid, gradient, covariance, variance, total_weight)

    def curvature(self, trust_radius: jax.Array) -> Tree:
        """Ĥ = max(cov / var, |ḡ| / (trust_radius·√var)), and 0 where var is 0."""

        def estimate(gradient: jax.Array, covariance: jax.Array, variance: jax.Array) -> jax.Array:
            has_moved = variance > 0
            variance = jnp.where(has_moved, variance, 1)
            radius = like(trees.leading(trust_radius, variance), variance) * jnp.sqrt(variance)
            slope = jnp.maximum(covariance / variance, abs(gradient) / radius)
            return jnp.where(has_moved, trees.saturate(slope), 0)

        return jax.tree.map(estimate, self.gradient, self.covariance, self.variance)

    def newton_point(self, newton_rate: jax.Array, trust_radius: jax.Array) -> Tree:
        """θ̄ − η₂·ḡ/Ĥ, with no step where Ĥ is 0."""

        def move(centroid: jax.Array, gradient: jax.Array, curvature: jax.Array) -> jax.Array:
            rate = like(trees.leading(newton_rate, centroid), centroid)
            return centroid - rate * (gradient / jnp.where(curvature > 0, curvature, jnp.inf))

        return jax.tree.map(move, self.centroid, self.gradient, self.curvature(trust_radius))
