"""Shrinking the singular values of a step that stand out, with matrix products only.

The factors lag the gradient, so they let through a direction that has just appeared, and a
momentum adds up in the few that last. Those few would limit the rate for all the others.
"""

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import widen
from ctagd_optax.eigenbasis import products

STEEPEST = 3.0  # The most that a round lifts the small singular values, against the largest.


def flattening(gram: jax.Array, narrow: jnp.dtype) -> jax.Array:
    """From UᵀU, the F with which each σ of UF is about 2σ / √(1 + 2σ²/mean σ²).

    That keeps a random square matrix's length.
    """

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return widen(products.product(left, right, narrow))

    identity = jnp.eye(len(gram), dtype=gram.dtype)
    gram = gram / (jnp.trace(gram) / len(gram) + products.TINY)
    square = product(gram, gram)
    bound = jnp.maximum(jnp.sum(square**2), 1) ** (1 / 4)  # On the largest eigenvalue.
    weight = (jnp.minimum((1 + 2 * bound) ** (1 / 4), STEEPEST) - 1) / 2

    def lift(gram: jax.Array, square: jax.Array) -> jax.Array:
        """From 1 + 2·weight at an eigenvalue of 0, to 1 at an eigenvalue of 1."""
        return identity + weight * (2 * identity - 4.5 * gram + 2.5 * square)

    first = lift(gram / bound, square / bound**2)
    gram = product(product(first, gram / bound), first)
    return product(first, lift(gram, product(gram, gram))) * (2 * jax.lax.rsqrt(1 + 2 * bound))
