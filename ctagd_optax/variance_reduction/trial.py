"""Which estimator the next gradient serves: momentum, STORM, or a trial of STORM.

STORM halves the samples per gradient, so it pays only if a sample's noise cancels over all of the
distance that averaging covers, from the average x to the path's point y. A trial measures that,
from two samples' gradients at both: g(y; 1), g(x; 1), g(x; 2), g(y; 2).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.averaging.window import Window
from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in

FIRST_TRIAL = 128  # In gradients. There is another whenever they double.
STORM_MEMORY = 4.0  # Its β is this over the gradients so far.
# Over a gradient's usual size: the largest estimate that is mostly free of noise, and the most
# noise that two samples may leave in g(y) − g(x).
QUIET, CANCELLED = 0.5, 0.03


class Turn(NamedTuple):
    stage: jax.Array
    place: jax.Array  # In a trial, from 0 to 3.

    @classmethod
    def start(cls) -> "Turn":
        return cls(trees.new_count(int(Stage.MOMENTUM)), trees.new_count())

    def at(self, *stages: Stage) -> jax.Array:
        return is_in(self.stage, *stages)

    @property
    def repeats_sample(self) -> jax.Array:
        return self.at(Stage.STORM_CLOSE) | (self.place % 2 == 1)

    @property
    def is_at_the_average(self) -> jax.Array:
        return (self.place == 1) | (self.place == 2)

    def mixed(self, estimate: Tree, grads: Tree, t: jax.Array) -> Tree:
        """STORM's two halves make v ← g(x_t) + (1 − β)·(v − g(x_{t−1})). Momentum's v stays."""
        kept, in_trial = 1 - STORM_MEMORY / t, self.at(Stage.STORM_TRIAL)
        cases = [self.at(Stage.STORM_OPEN), self.at(Stage.STORM_CLOSE), in_trial]
        on_estimate = jnp.select(cases, [kept, like(1, t), like(self.place > 0, t)], 1)
        on_gradient = jnp.select(cases, [-kept, like(1, t), like(1 - self.place % 2 * 2, t)], 0)
        return trees.each(_combined, estimate, grads, given=(on_estimate, on_gradient))

    def after(
        self, size: jax.Array, is_usable: jax.Array, window: Window, used: jax.Array, ends: Any
    ) -> "Turn":
        """`size` is the estimate's, over a gradient's usual one; `used` counts this gradient."""
        limit = jnp.where(self.place == 3, CANCELLED, QUIET)
        fails = ~is_usable | (self.repeats_sample & ~(size < limit))
        # STORM cannot pay while the loss still falls ahead of the path.
        fails |= jnp.where(
            self.at(Stage.STORM_TRIAL), (self.place > 0) & (window.trend < 0), window.lags
        )
        stage = first_match(
            (self.at(Stage.DONE) | ends, Stage.DONE),
            (self.at(Stage.MOMENTUM) & ~is_trial_due(used), Stage.MOMENTUM),
            (self.at(Stage.MOMENTUM), Stage.STORM_TRIAL),
            (fails, Stage.MOMENTUM),
            (self.at(Stage.STORM_TRIAL) & (self.place < 3), Stage.STORM_TRIAL),
            (self.at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
            otherwise=Stage.STORM_OPEN,
        )
        goes_on = self.at(Stage.STORM_TRIAL) & is_in(stage, Stage.STORM_TRIAL)
        return Turn(stage, jnp.where(goes_on, self.place + 1, 0))


def is_trial_due(used: jax.Array) -> jax.Array:
    return (used >= FIRST_TRIAL) & (used & (used - 1) == 0)


def _combined(estimate: jax.Array, grad: jax.Array, weights: Any) -> jax.Array:
    return weights[0] * estimate + weights[1] * grad
