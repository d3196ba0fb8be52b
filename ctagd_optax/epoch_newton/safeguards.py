"""The parts in which the two variants of CT-AGD differ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.secants import SecantSums

DISCOUNT = 0.98  # Per step.
OVERSHOOT_COSINE = 0.5
NEWTON_SHARE = 0.25  # Of the distance that a random walk of an epoch of such steps would cover.


class Published(NamedTuple):
    """The paper's choices."""

    @classmethod
    def start(cls, params: Tree) -> "Published":
        return cls()

    def observe(self, grads: Tree, params: Tree, sums: SecantSums) -> "Published":
        return self

    def counted(self, sums: SecantSums) -> Tree:
        """The weights of the entries in the quantile, of which only the sign matters."""
        return None

    def gamma(self, quantile: jax.Array) -> jax.Array:
        return quantile

    def multiplier(self, inverse_gamma: jax.Array) -> jax.Array:
        return inverse_gamma

    def limited(self, newton: Tree, params: Tree, sums: SecantSums, length: jax.Array) -> Tree:
        """The part of the Newton step that is taken."""
        return newton

    def last_step(self, newton: Tree, first_order: Tree) -> Tree:
        return newton


class Guarded(NamedTuple):
    """The practical variant, which lengthens steps only while the base's are too short.

    The slope ⟨g_t, Δ_t⟩ is negative when the last step could have been longer. It is unbiased,
    since the noise in g_t is independent of Δ_t, and for a convex loss it bounds the change in the
    loss from above.
    """

    slope: jax.Array  # The discounted sum of slopes.
    slope_error: jax.Array  # Its standard error, were the slopes pure noise.

    @classmethod
    def start(cls, params: Tree) -> "Guarded":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    @property
    def undershoots(self) -> jax.Array:
        return self.slope < -self.slope_error

    def observe(self, grads: Tree, params: Tree, sums: SecantSums) -> "Guarded":
        """`sums` holds this step's secant, and still the point at which it began."""

        def terms(g: jax.Array, x: jax.Array, old: jax.Array, weight: jax.Array) -> list[jax.Array]:
            # A frozen entry has no weight, so its gradient has no say.
            products = g * (x - old), (x - old) ** 2, g * g * jnp.minimum(weight, 1)
            return [norms.if_finite(product) for product in products]

        slope, *squares = norms.sum_of(terms, grads, params, sums.previous_params, sums.weight)
        move, size = map(norms.root, squares)
        total = DISCOUNT * self.slope + slope
        error = jnp.hypot(DISCOUNT * self.slope_error, slope)
        # An unstable direction has taken over, so older slopes, however steep, are void.
        overshot = self.undershoots & (slope > OVERSHOOT_COSINE * size * move)
        is_void = overshot | ~jnp.isfinite(total + error)
        after = Guarded(jnp.where(is_void, 0, total), jnp.where(is_void, 0, error))
        return trees.where(move > 0, after, self)

    def counted(self, sums: SecantSums) -> Tree:
        return sums.weight

    def gamma(self, quantile: jax.Array) -> jax.Array:
        return jnp.minimum(quantile, 1)

    def multiplier(self, inverse_gamma: jax.Array) -> jax.Array:
        return jnp.where(self.undershoots, inverse_gamma, 1)

    def limited(self, newton: Tree, params: Tree, sums: SecantSums, length: jax.Array) -> Tree:
        """The limit comes from the last move, so it follows the base's rate, schedule and masks."""
        reach = jnp.where(self.undershoots, NEWTON_SHARE * jnp.sqrt(length), 0)

        def limit(step: jax.Array, move: jax.Array, weight: jax.Array) -> jax.Array:
            longest = like(reach, move) * abs(move)
            return jnp.where(weight > 0, jnp.clip(step, -longest, longest), 0)

        return jax.tree.map(limit, newton, trees.minus(params, sums.previous_params), sums.weight)

    def last_step(self, newton: Tree, first_order: Tree) -> Tree:
        return jax.tree.map(jnp.add, newton, first_order)


VARIANTS: dict[str, type[Published] | type[Guarded]] = {"paper": Published, "practical": Guarded}
