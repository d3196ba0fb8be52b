"""What `minimize` gets from the user's function, and gives to optimizers that need the loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common.trees import Tree


def evaluate(grad_fn: Callable[[Tree], Any], params: Tree) -> tuple[Tree, dict[str, Any]]:
    """The gradient, and the keywords for `update` that a line search or a plateau rule takes.

    There are none unless `grad_fn` returns `(loss, gradient)`, which has one leaf too many to be
    a gradient.
    """
    result = grad_fn(params)
    is_pair = isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 1) == 0
    if not (is_pair and len(jax.tree.leaves(result)) > len(jax.tree.leaves(params))):
        return result, {}

    @jax.custom_jvp
    def loss(point: Tree) -> jax.Array:
        return grad_fn(point)[0]

    @loss.defjvp
    def _(points: tuple[Tree], tangents: tuple[Tree]) -> tuple[jax.Array, jax.Array]:
        value, grads = grad_fn(*points)
        slope = optax.tree.sum(jax.tree.map(jnp.multiply, grads, *tangents))
        return value, jnp.real(slope).astype(value.dtype)

    value, grads = result
    return grads, {"value": value, "grad": grads, "value_fn": lambda point: loss(point)}
