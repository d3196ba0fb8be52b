"""Steering `params` to the point at which a method wants its next gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, rounding, trees
from ctagd_optax.common.trees import Tree, like


class Query(NamedTuple):
    point: Tree  # The point asked for, in at least float32.
    hop: jax.Array  # The largest entry of the last update to a 16-bit leaf.
    drift: jax.Array  # How far `params` was from the point asked for.

    @classmethod
    def start(cls, params: Tree) -> "Query":
        dtype = trees.wide_dtype(params)
        return cls(trees.new_buffer(params), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def arrive(self, params: Tree, was_asked: jax.Array) -> tuple["Query", Tree]:
        """Returns the current point too, with 0 for any frozen entry that is not finite."""

        def reached(param: jax.Array, asked: jax.Array) -> jax.Array:
            return jnp.where(jnp.isfinite(param), rounding.reached(param, asked, self.hop), 0)

        here = jax.tree.map(reached, params, self.point)
        drift = jnp.where(was_asked, norms.rough_distance(self.point, here), self.drift)
        return self._replace(drift=drift), here

    def ask(self, point: Tree, grads: Tree, params: Tree) -> tuple[Tree, "Query"]:
        """The updates that take `params` to `point`."""
        steps = trees.minus(for_params(point, params), params)
        pairs = zip(jax.tree.leaves(steps), jax.tree.leaves(params), strict=True)
        narrow = [step for step, param in pairs if rounding.is_narrow(param)]
        hop = like(norms.largest(jnp.nan_to_num, narrow), self.hop)
        return trees.as_updates(steps, grads, params), Query(point, hop, self.drift)


def for_params(point: Tree, params: Tree) -> Tree:
    """`point`, with the entries that `Query.arrive` set to 0 as `params` has them."""
    return jax.tree.map(lambda x, p: jnp.where(jnp.isfinite(p), x, like(p, x)), point, params)
