"""How far back an average of iterates should reach."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like

TREND_SHARE = 0.05
LAGGING = -0.7  # Over four standard errors of the trend, were its signs random.
STEP_DECAY = 0.9
ANNEALED = 0.4  # The recent steps' share of the window's, at which its older part is stale.
MEAN_STEP_SHARE = 0.02  # At most, so that a shrunken window still knows that steps were long.
FAR = 25.0  # Times the usual ‖y − x‖².
KEPT = 0.5  # Of the window, on each update at which it is stale.


class Window(NamedTuple):
    """The slope ⟨g, y − x⟩ is negative when the loss still falls beyond the point y.

    For a convex loss the average x is then the worse of the two.
    """

    age: jax.Array  # The iterates in the window.
    trend: jax.Array  # The running mean of the slope's sign.
    recent_step: jax.Array  # A decaying maximum of the steps' lengths,
    mean_step: jax.Array  # and their mean over the window.
    mean_lead: jax.Array  # That of ‖y − x‖².

    @classmethod
    def start(cls, params: Tree) -> "Window":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    @property
    def lags(self) -> jax.Array:
        return self.trend < LAGGING

    @property
    def is_annealed(self) -> jax.Array:
        return self.recent_step < ANNEALED * self.mean_step

    def is_left_behind(self, lead: jax.Array, slope: jax.Array) -> jax.Array:
        """After a change in the data, a quick base can arrive before the trend has turned."""
        return (slope < 0) & (lead > FAR * self.mean_lead)

    @property
    def kept(self) -> jax.Array:
        """The share of the window to keep. Under clean progress it nears 0, which is the base."""
        unless_lagging = jnp.clip((1 + self.trend) / (1 + LAGGING), 0, 1)
        return jnp.where(self.is_annealed, KEPT, 1) * unless_lagging

    @property
    def memory(self) -> jax.Array:
        """The newest value's share in a mean over the window."""
        return 3 / (self.age + 3)

    def after(self, length: jax.Array, lead: jax.Array, slope: jax.Array) -> "Window":
        share = jnp.minimum(self.memory, MEAN_STEP_SHARE)
        return Window(
            age=self.age + 1,
            trend=trees.blend(self.trend, jnp.sign(jnp.nan_to_num(slope)), TREND_SHARE),
            recent_step=jnp.maximum(length, STEP_DECAY * self.recent_step),
            mean_step=trees.blend(self.mean_step, length, share),
            mean_lead=trees.blend(self.mean_lead, trees.saturate(lead), self.memory),
        )

    def shortened(self, kept: jax.Array) -> "Window":
        return self._replace(age=like(kept, self.age) * self.age)
