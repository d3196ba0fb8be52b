"""The arrays of a template."""

from typing import Any

import jax
import jax.numpy as jnp


def blank(scalar: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """With the container, the stacked axes and the devices of one of a fresh state's scalars."""

    def array(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(shape=(*leaf.shape, *shape), dtype=dtype)
        return jnp.zeros_like(leaf, dtype, shape=(*leaf.shape, *shape))

    return jax.tree.map(array, scalar)
