"""How hard a base with momentum can be pulled towards its average.

x lags z, so taking gradients at y = z + β·(x − z) takes share·β / (1 − β) from the base's damping,
1 − momentum. The damping is not known, but the base's energy balance measures it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree

SPARE = 0.3  # The share of the damping that the pull may take.
OVERSHOOT = 2.0  # 1/2 would be exact for one mode; steps favour sharper ones than y − x does.
BACK_OFF = 8.0  # How much faster the pull falls than it recovers.
LOWEST = -10.0


class Reading(NamedTuple):
    """The sums over the tree that an update of an average needs."""

    step_square: jax.Array
    lead_square: jax.Array  # ‖y − x‖².
    slope: jax.Array  # ⟨g, y − x⟩.
    work: jax.Array  # −⟨g, step⟩.
    poison: jax.Array

    @classmethod
    def of(cls, grad: jax.Array, x: jax.Array, y: jax.Array, step: jax.Array) -> "Reading":
        # A frozen entry has y = x, and so no say, whatever it and its gradient hold.
        products = (y - x) ** 2, grad * (y - x), -grad * step
        return cls._make([step**2, *map(norms.if_finite, products), norms.poison(grad)])

    @property
    def is_finite(self) -> jax.Array:
        """Whether the gradient was."""
        return self.poison == 0


class Damping(NamedTuple):
    """The first two are means over the window, whose ratio is about 1 − momentum."""

    work: jax.Array  # What the gradient does on a step, and the damping takes out again.
    swing: jax.Array  # The slope, which is the energy of the swing around x.
    log_allowed: jax.Array  # On β / (1 − β). It moves slowly, or it would pump the swing itself.

    @classmethod
    def start(cls, params: Tree) -> "Damping":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    @property
    def allowed(self) -> jax.Array:
        return jnp.exp(self.log_allowed)

    def after(
        self, reading: Reading, pull: jax.Array, reach: jax.Array, share: jax.Array
    ) -> "Damping":
        """y moves by `reach` times the step. The slope falls along the way, by the curvature."""
        has_lead = reading.lead_square > 0
        curvature = reading.slope / jnp.where(has_lead, reading.lead_square, 1)
        work = reach * (reading.work - OVERSHOOT * reach * curvature * reading.step_square)
        new = jnp.nan_to_num(work), jnp.nan_to_num(reading.slope)
        work, swing = trees.blend((self.work, self.swing), new, share)
        is_over = (swing > 0) & (share * pull / (1 - pull) * swing > SPARE * work)
        log_allowed = self.log_allowed + share * jnp.where(is_over, -BACK_OFF, 1)
        return Damping(work, swing, jnp.clip(log_allowed, LOWEST, 0))
