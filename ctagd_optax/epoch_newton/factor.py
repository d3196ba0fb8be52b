"""The annealed factor 1/γ_t on the base's rate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.quantile import Quantile, clipped_quantile

UNDERSHOOTING = -0.35  # Two standard errors of the trend, were the slopes' signs random.
CREEP = 1.02  # Slowly, so that an unstable direction shows before it has grown.


class Bounds(NamedTuple):
    """The hyperparameters of γ, any of which may be traced."""

    quantile: ArrayLike
    min_curvature: ArrayLike
    max_curvature: ArrayLike


def first_gamma(params: Tree) -> Quantile:
    return Quantile(*(jnp.array(x, trees.wide_dtype(params)) for x in (1, 0, 0)))


def annealed(gamma: jax.Array, t: jax.Array, steps_per_epoch: ArrayLike) -> jax.Array:
    """1/γ_t, with γ_t = γ − (γ − 1)·t/T."""
    return 1 / (gamma - (gamma - 1) * like(t, gamma) / like(steps_per_epoch, gamma))


def scalars(gamma: Quantile, multiplier: jax.Array) -> dict[str, jax.Array]:
    return {
        "gamma": gamma.value,
        "rate_multiplier": multiplier,
        "share_at_min_curvature": gamma.share_at_lower,
        "share_at_max_curvature": gamma.share_at_upper,
    }


class Factor(NamedTuple):
    """The default variant's, which lengthens steps as far as the slope ⟨g, y − x⟩ supports.

    While the slope is mostly negative, it may undo the shortening that comes with averaging. It
    goes past the base's own length only during an unbroken run of negative slopes.
    """

    gamma: Quantile
    headroom: jax.Array  # The longest step allowed, over the base's.
    multiplier: jax.Array  # On the next step.

    @classmethod
    def start(cls, params: Tree) -> "Factor":
        return cls(first_gamma(params), *(jnp.ones((), trees.wide_dtype(params)) for _ in range(2)))

    def tuned(self, curvature: Tree, bounds: Bounds) -> "Factor":
        """γ is the quantile of Ĥ over the weights that moved, and at most 1."""
        found = clipped_quantile(curvature, *bounds, skips_zeros=True, default=1)
        return self._replace(gamma=found._replace(value=jnp.minimum(found.value, 1)))

    def after(
        self, slope: jax.Array, wanted: jax.Array, trend: jax.Array, shortening: jax.Array
    ) -> "Factor":
        """`wanted` is the next step's 1/γ_t, and `shortening` the average's factor on it."""
        change = jnp.select([slope < 0, slope > 0], [like(CREEP, slope), like(0.5, slope)], 1)
        headroom = jnp.clip(change * self.headroom, 1, 1 / self.gamma.value)
        allowed = headroom / jnp.where(trend < UNDERSHOOTING, shortening, 1)
        return Factor(self.gamma, headroom, jnp.minimum(wanted, allowed))
