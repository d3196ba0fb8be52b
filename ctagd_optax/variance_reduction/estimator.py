"""The gradient estimate v of a normalized path, with STORM's half-finished pair."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction import rules


class Estimator(NamedTuple):
    """Each method acts only if its flag is true, so that a stage pays only for its own work."""

    value: Tree
    held: Tree  # The first gradient of a pair. It waits here so that a pair can be dropped whole.
    is_holding: jax.Array

    @classmethod
    def start(cls, params: Tree) -> "Estimator":
        return cls(trees.new_buffer(params), trees.new_buffer(params), jnp.array(False))

    def hold(self, order: InOrder, flag: jax.Array, grads: Tree) -> "Estimator":
        """Keeps `grads` for the next update only."""
        held = order.when(flag, lambda _: grads, self.held)
        return self._replace(held=held, is_holding=flag)

    def gap(self, order: InOrder, flag: jax.Array, grads: Tree) -> jax.Array:
        """The distance from the held gradient to `grads`, or 0."""
        zero = jnp.zeros((), trees.wide_dtype(self.held))
        return order.when(flag, lambda _: norms.distance(self.held, grads), zero)

    def mix(self, order: InOrder, flag: jax.Array, grads: Tree, beta: ArrayLike) -> "Estimator":
        value = order.when(flag, lambda old: rules.momentum(old, grads, beta), self.value)
        return self._replace(value=value)

    def close_pair(
        self, order: InOrder, flag: jax.Array, grads: Tree, beta: ArrayLike
    ) -> "Estimator":
        value = order.when(
            flag & self.is_holding, lambda old: rules.storm(old, self.held, grads, beta), self.value
        )
        return self._replace(value=value)

    def step(self, length: ArrayLike) -> Callable[[], Tree]:
        """−η·N(v), as a function, so that the norm is taken only where the step is."""
        return lambda: rules.normalized_step(self.value, length, norms.norm(self.value))
