"""How much outer momentum a base with a momentum of its own can bear.

x lags y, so the drift β·s·(y − x) takes β·s from the base's damping, 1 − momentum. The damping is
not known, but the base's energy balance measures it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree

SPARE = 0.3  # The share of the damping that the drift may take.
OVERSHOOT = 2.0  # 1/2 would be exact for one mode; steps favour sharper ones than y − x does.
BACK_OFF = 8.0  # How much faster β falls than it recovers.
LOWEST = -10.0


class Reading(NamedTuple):
    """The sums over the tree that an update of an average needs."""

    step_square: jax.Array
    step_sum: jax.Array  # Of the absolute values.
    lead_square: jax.Array  # ‖y − x‖².
    slope: jax.Array  # ⟨g, y − x⟩.
    work: jax.Array  # −⟨g, step⟩.
    poison: jax.Array  # The gradient's entries that are not finite.

    @classmethod
    def of(cls, grad: jax.Array, x: jax.Array, y: jax.Array, after: jax.Array) -> "Reading":
        # A frozen entry has y = x, and so no say, whatever it and its gradient hold.
        lead, step, usable = (
            norms.if_number(y - x),
            norms.if_number(after - y),
            norms.if_finite(grad),
        )
        return cls(step**2, abs(step), lead**2, usable * lead, -usable * step, grad - usable)

    @property
    def has_moved(self) -> jax.Array:
        return self.step_sum > 0

    @property
    def is_finite(self) -> jax.Array:
        """Whether the gradient was."""
        return self.poison == 0


class Damping(NamedTuple):
    """The first two are means over the window, whose ratio is about 1 − momentum."""

    work: jax.Array  # What the gradient does on a step, and the damping takes out again.
    swing: jax.Array  # The slope, which is the energy of the oscillation around x.
    log_allowed: jax.Array  # On β. It moves slowly, or it would pump the oscillation itself.

    @classmethod
    def start(cls, params: Tree) -> "Damping":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    @property
    def allowed(self) -> jax.Array:
        return jnp.exp(self.log_allowed)

    def after(self, reading: Reading, drift: jax.Array, share: jax.Array) -> "Damping":
        """The slope falls along a step, by the curvature."""
        has_lead = reading.lead_square > 0
        curvature = reading.slope / jnp.where(has_lead, reading.lead_square, 1)
        work = reading.work - OVERSHOOT * curvature * reading.step_square
        new = jnp.nan_to_num(work), jnp.nan_to_num(reading.slope)
        work, swing = trees.blend((self.work, self.swing), new, share)
        is_over = (swing > 0) & (drift * swing > SPARE * work)
        log_allowed = self.log_allowed + share * jnp.where(is_over, -BACK_OFF, 1)
        return Damping(work, swing, jnp.clip(log_allowed, LOWEST, 0))
