"""Schedule-free averaging, with a window that shortens when the average lags.

The base moves z, x is a weighted mean of z, and gradients are taken at y = z + β·(x − z), which is
the user's `params`. The same x is also a mean of the y's, and is computed so: what a later link
of the chain does to y then reaches x and z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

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

    @classmethod
    def start(cls, params: Tree) -> "Average":
        lag = jnp.zeros((), trees.wide_dtype(params))
        return cls(trees.new_buffer(params), trees.new_buffer(params), lag, Window.start(params))

    def safe_pull(self, pull: ArrayLike) -> jax.Array:
        """The pull of a short window would undo the damping of a base with momentum."""
        pull = jnp.minimum(like(pull, self.lag), 0.99)  # At 1, y would not move.
        allowed = jnp.minimum(self.window.age / FULL_PULL_AGE, 1) ** 2
        return pull * allowed / (1 - pull + pull * allowed)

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
        self, points: Points, grads: Tree, steps: Tree, pull: jax.Array, power: ArrayLike
    ) -> "Average":
        """Takes in the base's `steps` from z.

        An update at which the base stands still, to skip or to accumulate, is not averaged in.
        """
        x, y, _ = points
        length = norms.rough_norm(steps)
        share = jnp.where(length != 0, self.window.share(power), 0)
        # The next y lies this share of the way from x to the next z.
        reach = 1 - pull * (1 - share)

        def next_query(x: jax.Array, y: jax.Array, step: jax.Array) -> jax.Array:
            drift = like(share * pull / (1 - pull), y) * trees.gap(y, x)
            return y + (drift + like(reach, y) * like(step, y))

        # A frozen entry has y = x, and so no say, whatever it and its gradient hold.
        slope = norms.finite_sum_of(lambda g, x, y: like(g, y) * (y - x), grads, x, y)
        window = self.window.after(length, slope, share)
        asked = jax.tree.map(next_query, x, y, steps)
        moved = Average(x, asked, 1 - share / reach, window)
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
