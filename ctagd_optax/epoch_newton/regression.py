"""A weighted regression of each coordinate's gradient on its value, in Welford's running form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree


class Regression(NamedTuple):
    """The moments are cleared by the next epoch's first gradient, so `curvature` can read them."""

    centroid: Tree  # θ̄; once the epoch has ended, where its Newton step went.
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
        means = (
            trees.approach(self.centroid, params, share),
            trees.blend(self.gradient, grads, share),
        )
        centroid, gradient = settled(means)
        offset, surprise = trees.minus(centroid, params), trees.minus(gradient, grads)
        return Regression(
            centroid=centroid,
            gradient=gradient,
            covariance=trees.each(_moment, self.covariance, offset, surprise, given=share),
            variance=trees.each(_moment, self.variance, offset, offset, given=share),
            total_weight=self.total_weight + weight,
        )

    def slopes(self) -> Tree:
        """cov / var, held above 0; and 0 for a weight that has not moved."""
        return jax.tree.map(_slope, self.covariance, self.variance)

    def trusted(self, slopes: Tree, trust_radius: jax.Array) -> Tree:
        """Ĥ = max(slope, |ḡ| / (trust_radius·√var)), which keeps the Newton step near the data."""
        return trees.each(_trusted, slopes, self.gradient, self.variance, given=trust_radius)

    def newton_point(
        self, params: Tree, curvature: Tree, newton_rate: jax.Array, share: jax.Array
    ) -> Tree:
        """A `share` of the way to θ̄ − η₂·ḡ/Ĥ, for each weight that is on its way there from θ̄.

        The others oscillate or are past it. Averaging serves them better, and to move one without
        its momentum could add energy.
        """
        operands = params, self.centroid, self.gradient, curvature
        return trees.each(_onward, *operands, given=(newton_rate, share))


def _moment(old: jax.Array, left: jax.Array, right: jax.Array, share: jax.Array) -> jax.Array:
    """`left` and `right` are measured from the new means."""
    left, right = (trees.saturate(norms.if_number(x)) for x in (left, right))
    new = (1 - share) * old + share / (1 - share) * left * right
    return jnp.where(share < 1, trees.saturate(new), 0)


@jax.jit
def _slope(covariance: jax.Array, variance: jax.Array) -> jax.Array:
    limits = jnp.finfo(variance.dtype)
    return jnp.where(variance > 0, jnp.clip(covariance / variance, limits.tiny, limits.max), 0)


def _trusted(
    slope: jax.Array, gradient: jax.Array, variance: jax.Array, radius: jax.Array
) -> jax.Array:
    floor = trees.saturate(abs(gradient) / (radius * jnp.sqrt(variance)))
    return jnp.where(variance > 0, jnp.maximum(slope, floor), 0)


def _onward(
    param: jax.Array, centroid: jax.Array, gradient: jax.Array, curvature: jax.Array, given: Any
) -> jax.Array:
    newton_rate, share = given
    step, done = -newton_rate * (gradient / curvature), param - centroid
    is_on_its_way = (curvature > 0) & (jnp.sign(step) == jnp.sign(done)) & (abs(done) < abs(step))
    return jnp.where(is_on_its_way, param + share * (step - done), param)
