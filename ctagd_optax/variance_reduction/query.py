"""Steering `params` to the point at which a method wants its next gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like


class Query(NamedTuple):
    point: Tree  # The point asked for, in at least float32.
    hop: jax.Array  # The largest entry of the last update to a 16-bit leaf.
    drift: jax.Array  # How far `params` was from the point asked for.

    @classmethod
    def start(cls, params: Tree) -> "Query":
        dtype = trees.wide_dtype(params)
        return cls(trees.new_buffer(params), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def reached(self, params: Tree, asked: Tree = None) -> Tree:
        """The current point. It is `params`, so that projections and edits count.

        But a 16-bit entry within rounding of the point asked for stands for that point: otherwise
        small steps would never add up. A step that overwrites `point` passes it as `asked`.
        """

        def unround(param: jax.Array, asked: jax.Array) -> jax.Array:
            actual = like(param, asked)
            if not _is_narrow(param):
                return actual
            rounding = float(jnp.finfo(param.dtype).eps) * (abs(asked) + like(self.hop, asked))
            return jnp.where(abs(actual - asked) <= rounding, asked, actual)

        return jax.tree.map(unround, params, self.point if asked is None else asked)

    def measure_drift(self, order: InOrder, flag: jax.Array, params: Tree) -> "Query":
        drift = order.when(flag, lambda _: norms.logged_distance(self.point, params), self.drift)
        return self._replace(drift=drift)

    def move(
        self, order: InOrder, flag: jax.Array, params: Tree, step: Callable[[], Tree]
    ) -> "Query":
        """Asks for the current point plus `step()`."""

        def moved(asked: Tree) -> Tree:
            return jax.tree.map(lambda x, s: x + like(s, x), self.reached(params, asked), step())

        return self._replace(point=order.when(flag, moved, self.point))

    def go_to(self, order: InOrder, flag: jax.Array, target: Callable[[], Tree]) -> "Query":
        point = order.when(flag, lambda _: target(), self.point)
        return self._replace(point=point)

    def updates(self, grads: Tree, params: Tree) -> tuple[Tree, "Query"]:
        """The updates that take `params` to the point asked for."""
        steps = trees.minus(self.point, params)
        hop = jnp.zeros_like(self.hop)
        for step, param in zip(jax.tree.leaves(steps), jax.tree.leaves(params), strict=True):
            if _is_narrow(param):
                hop = jnp.maximum(hop, like(jnp.max(abs(step), initial=0), hop))
        return trees.as_updates(steps, grads, params), self._replace(hop=hop)


def _is_narrow(param: jax.Array) -> bool:
    return param.dtype.itemsize < 4
