"""Steering `params` to the point at which a method wants its next gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, rounding, trees
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like


class Query(NamedTuple):
    point: Tree  # The point asked for, in at least float32.
    hop: jax.Array  # The largest entry of the last update to a 16-bit leaf.
    drift: jax.Array  # How far `params` was from the point asked for.

    @classmethod
    def start(cls, params: Tree) -> "Query":
        dtype = trees.wide_dtype(params)
        return cls(trees.new_buffer(params), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def here(self, params: Tree) -> Tree:
        """The current point, with 0 for any frozen entry that is not finite."""

        def reached(param: jax.Array, asked: jax.Array) -> jax.Array:
            return jnp.where(jnp.isfinite(param), rounding.reached(param, asked, self.hop), 0)

        return jax.tree.map(reached, params, self.point)

    def arrive(self, params: Tree, grads: Tree, was_asked: jax.Array) -> tuple["Query", norms.Norm]:
        """Notes the drift, and from the same pass returns the gradient's norm."""

        def terms(x: jax.Array, asked: jax.Array, grad: jax.Array) -> Any:
            return (x - asked) ** 2, norms.Squares.of(grad)

        gap, squares = norms.sum_of(terms, self.here(params), self.point, grads)
        drift = jnp.where(was_asked, like(norms.root(gap), self.drift), self.drift)
        return self._replace(drift=drift), squares.norm

    def ask(self, point: Tree, grads: Tree, params: Tree) -> tuple[Tree, "Query"]:
        """The updates that take `params` to `point`."""
        point = settled(point)
        steps = trees.minus(for_params(point, params), params)
        pairs = zip(jax.tree.leaves(steps), jax.tree.leaves(params), strict=True)
        narrow = [step for step, param in pairs if rounding.is_narrow(param)]
        hop = like(norms.largest(jnp.nan_to_num, narrow), self.hop)
        return trees.as_updates(steps, grads, params), Query(point, hop, self.drift)


def for_params(point: Tree, params: Tree) -> Tree:
    """`point`, with the entries that `Query.here` set to 0 as `params` has them."""
    return jax.tree.map(lambda x, p: jnp.where(jnp.isfinite(p), x, like(p, x)), point, params)
