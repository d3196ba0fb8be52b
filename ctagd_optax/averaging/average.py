"""A running average of the weights, which also serves them as an outer momentum.

The base moves y, the user's `params`. With β the outer momentum and s the newest point's share,

    y ← y + β·s·(y − x) + min(1, 2.4·(1 − β))·(the base's step),    x ← x + s·(y − x).

That is the schedule-free method at 2.4 times the base's rate. So y jitters less than the base alone
would, and x, though it lags y, travels further than the base where the gradient persists.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.damping import Damping, Reading
from ctagd_optax.averaging.window import Window
from ctagd_optax.common import norms, rounding, trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like

MOMENTUM, WEIGHT_POWER = 0.8, 1.0
SPEED_UP = 2.4  # More would amplify the noise in flat directions until the base alone is better.
LARGEST_MOMENTUM = 0.99
RAMP = 500  # The updates over which β comes in.


class Rates(NamedTuple):
    """The coefficients of one update."""

    share: jax.Array  # s.
    drift: jax.Array  # β·s.
    step: jax.Array  # On the base's step.


class Points(NamedTuple):
    mean: Tree  # x.
    query: Tree  # y.

    def for_base(self, rates: Rates, params: Tree, jump: Tree = None) -> Tree:
        """The base's `params`. The next y is a mix of y and of where the base goes from here.

        So it meets a convex constraint that the base imposes.
        """
        point = self.query
        if jump is not None:
            point = trees.each(_next, point, jump, given=1 / rates.step)
        return optax.tree.cast_like(self.drifted(point, rates.drift / rates.step), params)

    def drifted(self, point: Tree, drift: jax.Array) -> Tree:
        return trees.each(_drifted, point, *self, given=drift)


class Average(NamedTuple):
    previous: Tree  # x before the last update.
    asked: Tree  # y as the last update meant it to be.
    lag: jax.Array  # The share of the way from y back to `previous` at which x lies.
    window: Window
    damping: Damping

    @classmethod
    def start(cls, params: Tree) -> "Average":
        lag = jnp.zeros((), trees.wide_dtype(params))
        buffers = trees.new_buffer(params), trees.new_buffer(params)
        return cls(*buffers, lag, Window.start(params), Damping.start(params))

    def rates(
        self, momentum: ArrayLike, power: ArrayLike = WEIGHT_POWER, speed_up: float = SPEED_UP
    ) -> Rates:
        """β comes in slowly, since a short window takes most damping and measures it worst."""
        momentum = jnp.minimum(like(momentum, self.lag), LARGEST_MOMENTUM)
        span = (like(power, self.lag) + 1) / (1 - momentum)
        share = span / (self.window.age + span)
        beta = momentum * jnp.minimum(self.window.age / RAMP, 1) ** 2 * self.damping.allowed
        return Rates(share, beta * share, jnp.minimum(speed_up * (1 - beta), 1))

    def query(self, params: Tree) -> Tree:
        return jax.tree.map(_reached, params, self.asked, self.previous)

    def locate(self, params: Tree) -> Points:
        query = self.query(params)
        return Points(settled(trees.each(_mean, query, self.previous, given=self.lag)), query)

    def answer(self, params: Tree) -> Tree:
        """x, but `params` for a leaf that a later link has just changed.

        A mean need not meet that link's constraint, unless it is convex.
        """

        def choose(x: jax.Array, param: jax.Array, asked: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(self._edits(param, asked, old).any(), like(param, x), x)

        return jax.tree.map(choose, self.locate(params).mean, params, self.asked, self.previous)

    def is_edited(self, params: Tree) -> jax.Array:
        """Whether any leaf is not where the last update meant it to be."""
        return norms.largest(self._edits, self.query(params), self.asked, self.previous) > 0

    def _edits(self, param: jax.Array, asked: jax.Array, old: jax.Array) -> jax.Array:
        scale = abs(old) + like(self.window.recent_step, old)
        return rounding.is_edited(param, asked, scale) & (self.window.recent_step > 0)

    def advance(
        self, points: Points, rates: Rates, grads: Tree, steps: Tree, jump: Tree = None
    ) -> tuple["Average", Reading]:
        """Takes in the base's `steps`, but not yet the drift.

        An update at which the base stands still, to skip or to accumulate, is not averaged in.
        """
        asked = points.query if jump is None else jax.tree.map(jnp.add, points.query, jump)
        asked = settled(trees.each(_next, asked, steps, given=rates.step))
        reading = norms.sum_of(Reading.of, grads, *points, asked)
        reading, mean, asked = settled((reading, points.mean, asked))
        length, lead = norms.root(reading.step_square) / rates.step, reading.lead_square
        moved = Average(
            previous=None,
            asked=None,
            lag=1 - rates.share,
            window=self.window.after(length, lead, reading.slope),
            damping=self.damping.after(reading, rates.drift, self.window.memory),
        )
        kept = jnp.where(self.window.is_left_behind(lead, reading.slope), 0, moved.window.kept)
        still = self._replace(previous=None, asked=None, lag=jnp.ones_like(self.lag))
        scalars = trees.where(reading.has_moved, moved.shortened(kept), still)
        return scalars._replace(previous=mean, asked=asked), reading

    def with_drift(self, query: Tree, rates: Rates, reading: Reading) -> "Average":
        drift = jnp.where(reading.has_moved, rates.drift, 0)
        return self._replace(asked=settled(Points(self.previous, query).drifted(self.asked, drift)))

    def shortened(self, kept: jax.Array) -> "Average":
        """Keeps this share of the window, and draws x as much towards y."""
        return self._replace(
            lag=like(kept, self.lag) * self.lag, window=self.window.shortened(kept)
        )

    def updates(self, grads: Tree, params: Tree) -> Tree:
        return trees.as_updates(trees.minus(self.asked, params), grads, params)


@jax.jit
def _reached(param: jax.Array, asked: jax.Array, previous: jax.Array) -> jax.Array:
    return rounding.reached(param, asked, asked - previous)


def _mean(y: jax.Array, previous: jax.Array, lag: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(y), y + lag * (previous - y), y)


def _next(y: jax.Array, step: jax.Array, rate: jax.Array) -> jax.Array:
    return y + rate * like(step, y)


def _drifted(point: jax.Array, x: jax.Array, y: jax.Array, drift: jax.Array) -> jax.Array:
    return point + drift * trees.gap(y, x)
