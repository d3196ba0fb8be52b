"""The update rules of the three paths, shared by the blocks and by the full methods."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like


def normalized_step(direction: Tree, length: ArrayLike, norm: Norm) -> Tree:
    """−η·N(v), given ‖v‖. It is zero where v is zero."""
    factor = jnp.where(norm.scaled > 0, -like(length, norm.scaled) / norm.scaled, 0)
    return trees.scale(factor, trees.scale(norm.scale, direction))


def momentum(estimate: Tree, grads: Tree, beta: ArrayLike) -> Tree:
    """v = (1 − β)·v + β·g."""
    return trees.blend(estimate, grads, beta)


def storm(estimate: Tree, old_grads: Tree, grads: Tree, beta: ArrayLike) -> Tree:
    """v = g + (1 − β)·(v − g_old), where both gradients come from one sample."""
    return jax.tree.map(
        lambda mixed, old, new: trees.saturate(mixed + (like(new, old) - old)),
        momentum(estimate, old_grads, beta),
        old_grads,
        grads,
    )


class AdaGradScale(NamedTuple):
    """b = √(b₀² + Σ‖g‖²), with the rounding error that would stop it growing in float32."""

    value: jax.Array
    remainder: jax.Array

    @classmethod
    def start(cls, params: Tree, initial: float = 1.0) -> "AdaGradScale":
        dtype = trees.wide_dtype(params)
        return cls(jnp.array(initial, dtype), jnp.zeros((), dtype))

    def grow(self, grad_norm: Norm) -> "AdaGradScale":
        """Ignores a gradient that is not finite."""
        size = jnp.where(grad_norm.is_finite, like(grad_norm.value, self.value), 0)
        # √(b² + ‖g‖²) − b, without squares or cancellation.
        ratio = self.value / jnp.maximum(size, jnp.finfo(size.dtype).tiny)
        growth = size / (jnp.hypot(ratio, 1) + ratio) + self.remainder
        value = trees.saturate(self.value + growth)
        return AdaGradScale(value, trees.saturate(growth - (value - self.value)))

    def step(self, grads: Tree, grad_norm: Norm, rate: ArrayLike) -> Tree:
        """−η·g/b, or zero for a gradient that is not finite."""
        # Both are scaled first, since XLA may multiply by 1/b, which can underflow.
        size, scale = (like(x * grad_norm.scale, self.value) for x in (grad_norm.value, self.value))
        length = like(rate, self.value) * size / scale
        step = normalized_step(trees.widen(grads), length, grad_norm)
        return jax.tree.map(lambda leaf: jnp.where(grad_norm.is_finite, leaf, 0), step)
