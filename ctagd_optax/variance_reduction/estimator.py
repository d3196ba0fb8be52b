"""The gradient estimate v of a normalized path, with STORM's half-finished pair."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like


class Estimator(NamedTuple):
    """The gradients that it is given must be finite."""

    value: Tree
    held: Tree  # The mean of the gradients set aside at one point: for a pair, a test or a score.
    is_holding: jax.Array  # Whether the last gradient was set aside.

    @classmethod
    def start(cls, params: Tree) -> "Estimator":
        return cls(trees.new_buffer(params), trees.new_buffer(params), jnp.array(False))

    def can_close(self, is_finite: jax.Array, same_sample: ArrayLike) -> jax.Array:
        """A pair is dropped whole unless both its gradients are finite and share their sample."""
        return self.is_holding & is_finite & jnp.asarray(same_sample, bool)

    def observe(self, grads: Tree, beta: ArrayLike, closes: ArrayLike) -> "Estimator":
        """v = (1 − β)·v + β·g; if g `closes` a pair, STORM's v = g + (1 − β)·(v − g_old)."""

        def estimate(value: jax.Array, held: jax.Array, grad: jax.Array) -> jax.Array:
            grad = like(grad, value)
            old = jnp.where(closes, held, grad)
            return trees.saturate(trees.blend(value, old, beta) + (grad - old))

        return self._replace(value=jax.tree.map(estimate, self.value, self.held, grads))

    def hold(self, grads: Tree, share: ArrayLike) -> "Estimator":
        return Estimator(self.value, trees.blend(self.held, grads, share), jnp.asarray(share, bool))
