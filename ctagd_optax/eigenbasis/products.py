"""Matrix products whose rounding is chosen here, and not by a device's default."""

from typing import Any

import jax
import jax.numpy as jnp

TINY = 1e-30  # Keeps a quotient of sizes finite, and is not rounded to 0 in bfloat16.


def product(left: jax.Array, right: jax.Array, narrow: Any, result: Any = None) -> jax.Array:
    """Of operands that are rounded to `narrow`, as the result is by default."""
    precision = "default" if narrow == jnp.bfloat16 else "highest"
    left, right = left.astype(narrow), right.astype(narrow)
    return jnp.matmul(left, right, precision=precision, preferred_element_type=result or narrow)
