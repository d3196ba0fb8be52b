"""The steps of the paths, shared by the blocks and by the full methods."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like


def usable(grads: Tree, is_finite: jax.Array) -> Tree:
    return trees.zero_unless(is_finite, trees.widen(grads))


def normalized_step(direction: Tree, length: ArrayLike, norm: Norm | None = None) -> Tree:
    """−η·N(v). It is zero where v is zero."""
    norm = norms.norm(direction) if norm is None else norm
    factor = jnp.where(
        norm.is_finite & (norm.scaled > 0), -like(length, norm.scaled) / norm.scaled, 0
    )
    return trees.scale(factor, trees.scale(norm.scale, direction))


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

    def length(self, grad_norm: Norm, rate: ArrayLike) -> jax.Array:
        """Of the step −η·g/b; 0 for a gradient that is not finite."""
        # Both are scaled first, since XLA may multiply by 1/b, which can underflow.
        size, scale = (like(x * grad_norm.scale, self.value) for x in (grad_norm.value, self.value))
        return jnp.where(grad_norm.is_finite, like(rate, self.value) * size / scale, 0)
