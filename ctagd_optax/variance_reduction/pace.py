"""Finding the size of a step from the run itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree

FIRST_SHARE, SHORTEST = 2e-3, 1e-6  # The first `distance`: of the weights' RMS, and at least.
LINEAR = 0.95  # The share of its usual size that the gradient has along the way travelled.
BOOST, EARLY = 3.0, 100  # Later, a gradient that large comes from a growing oscillation.
RATE = 0.5  # In `distance`s.
SLOWING = 1e4  # After this many gradients, the rate falls like their inverse root.
DAMPING_GAIN, DAMPING_BIAS = 0.12, 0.3
RECOVERY = 0.03  # Of the damping's logarithm, per step, while the average lags.
STORM_STRIDE = 0.2  # STORM's estimate lacks the inertia that keeps momentum's long steps stable.
BAND = 1e12  # A step's length stays within this factor of the paper's, and so has its order.


class Pace(NamedTuple):
    """For a convex loss, Σ η⟨g, x₁ − x⟩ / ‖Σ η·g‖₁ is a lower bound on ‖x₁ − x*‖∞.

    That is D-Adaptation's bound (arXiv 2301.07733), taken per entry as in Prodigy (2306.06101).
    """

    distance: jax.Array  # The largest such bound so far; 0 before the first step.
    evidence: jax.Array  # Its numerator.
    log_damping: jax.Array  # Falls while the path mostly jitters around its average.
    stride: jax.Array  # The recent length of momentum's steps, before any schedule.

    @classmethod
    def start(cls, params: Tree) -> "Pace":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    def rate(self, t: jax.Array) -> jax.Array:
        return RATE * self.distance * jnp.exp(self.log_damping) * jax.lax.rsqrt(1 + t / SLOWING)

    def after(
        self,
        descent: jax.Array,
        gradient_sum: jax.Array,
        travelled: jax.Array,
        slope: jax.Array,
        lags: jax.Array,
        t: jax.Array,
        multiplier: jax.Array,
    ) -> "Pace":
        """Takes ⟨g, x₁ − x⟩, the denominator, a typical entry of |x − x₁|, ⟨g, x − average⟩."""
        evidence = trees.saturate(self.evidence + self.rate(t) * multiplier * descent)
        # A projection blocks steps, so that the numerator alone would grow without end.
        bound = jnp.minimum(jnp.where(gradient_sum > 0, evidence / gradient_sum, 0), travelled)
        # While the loss is all but linear since the start, the minimum is several times further.
        bound *= jnp.where((descent > LINEAR * gradient_sum) & (t < EARLY), BOOST, 1)
        push = DAMPING_GAIN * jax.lax.rsqrt(t) * (DAMPING_BIAS - jnp.sign(slope))
        push += jnp.where(lags, RECOVERY, 0)
        return self._replace(
            distance=jnp.clip(bound, self.distance, jnp.minimum(10 * self.distance, BAND)),
            evidence=evidence,
            log_damping=jnp.minimum(self.log_damping + push, 0),
        )

    def backed_off(self) -> "Pace":
        return Pace(
            self.distance / 4, jnp.zeros_like(self.evidence), self.log_damping, self.stride / 4
        )


def first_distance(square: jax.Array, entries: jax.Array) -> jax.Array:
    """From the sum of squares of the weights that have a gradient."""
    return jnp.clip(FIRST_SHARE * jnp.sqrt(square / jnp.maximum(entries, 1)), SHORTEST, 1e9)


def in_band(length: jax.Array, t: jax.Array, order: jax.Array) -> jax.Array:
    """The paper's steps have the length t**−`order`."""
    return jnp.clip(length, t**-order / BAND, t**-order * BAND)
