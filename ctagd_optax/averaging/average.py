"""Schedule-free averaging, with a window that shortens when the average lags.

The base moves z, x is a weighted mean of z, and gradients are taken at y = z + β·(x − z), which is
the user's `params`. The same x is also a mean of the y's, and is computed so: what a later link
of the chain does to y then reaches x and z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.averaging.damping import Damping, Reading
from ctagd_optax.averaging.window import Window
from ctagd_optax.common import norms, rounding, trees
from ctagd_optax.common.trees import Tree, like

FULL_PULL_AGE = 500


class Points(NamedTuple):
    answer: Tree  # x.
    query: Tree  # y.
    iterate: Tree  # z.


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

    def safe_pull(self, pull: ArrayLike) -> jax.Array:
        """It comes in slowly, since a short window takes most damping and measures it worst."""
        pull = jnp.minimum(like(pull, self.lag), 0.99)  # At 1, y would not move.
        lead = pull / (1 - pull) * jnp.minimum(self.window.age / FULL_PULL_AGE, 1) ** 2
        lead *= self.damping.allowed
        return lead / (1 + lead)

    def locate(self, params: Tree, pull: ArrayLike) -> Points:
        def reached(param: jax.Array, asked: jax.Array, previous: jax.Array) -> jax.Array:
            return rounding.reached(param, asked, asked - previous)

        query = jax.tree.map(reached, params, self.asked, self.previous)
        lead = like(pull, self.lag) / (1 - like(pull, self.lag))
        return Points(self._along(query, self.lag), query, self._along(query, -lead * self.lag))

    def answer(self, params: Tree) -> Tree:
        """x, but `params` for a leaf that a later link has just changed.

        A mean need not meet that link's constraint, unless it is convex.
        """

        def choose(x: jax.Array, param: jax.Array, asked: jax.Array, old: jax.Array) -> jax.Array:
            scale = abs(old) + like(self.window.recent_step, old)
            is_edited = rounding.is_edited(param, asked, scale) & (self.window.recent_step > 0)
            return jnp.where(is_edited.any(), like(param, x), x)

        answer = self.locate(params, 0).answer
        return jax.tree.map(choose, answer, params, self.asked, self.previous)

    def advance(
        self, points: Points, steps: Tree, reading: Reading, pull: jax.Array, power: ArrayLike
    ) -> "Average":
        """Takes in the base's `steps` from z.

        An update at which the base stands still, to skip or to accumulate, is not averaged in.
        """
        x, y, _ = points
        length = norms.root(reading.step_square)
        share = jnp.where(length != 0, self.window.share(power), 0)
        # The next y lies this share of the way from x to the next z.
        reach = 1 - pull * (1 - share)

        def next_query(x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
            drift = like(share * pull / (1 - pull), y) * trees.gap(y, x)
            return y + (drift + like(reach, y) * like(step, y))

        window = self.window.after(length, reading.slope, share)
        asked = jax.tree.map(next_query, x, y, steps)
        damping = self.damping.after(reading, pull, reach, share)
        moved = Average(x, asked, 1 - share / reach, window, damping)
        return moved.shortened(jnp.where(length != 0, window.kept, 1))

    def shortened(self, kept: jax.Array) -> "Average":
        """Keeps this share of the window, and draws x and z as much towards y."""
        return self._replace(
            lag=like(kept, self.lag) * self.lag, window=self.window.shortened(kept)
        )

    def updates(self, grads: Tree, params: Tree) -> Tree:
        return trees.as_updates(trees.minus(self.asked, params), grads, params)

    def _along(self, query: Tree, share: jax.Array) -> Tree:
        """The point this `share` of the way from y to `previous`."""

        def move(y: jax.Array, previous: jax.Array) -> jax.Array:
            return jnp.where(jnp.isfinite(y), y + like(share, y) * (previous - y), y)

        return jax.tree.map(move, query, self.previous)
