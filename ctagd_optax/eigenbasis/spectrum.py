"""Shrinking the singular values of a step that stand out, with matrix products only.

The factors lag the gradient, so they let through a direction that has just appeared, and a
momentum adds up in the few that last. Those few would limit the rate for all the others.
"""

import jax
import jax.numpy as jnp

STEEPEST = 3.0  # The most that a round lifts the small singular values, against the largest.


def flattened(step: jax.Array) -> jax.Array:
    """Each σ becomes about 2σ / √(1 + 2σ²/mean σ²), which keeps a random square matrix's length."""
    if step.shape[0] < step.shape[1]:
        return flattened(step.T).T
    if step.shape[1] == 1:
        return step
    identity = jnp.eye(step.shape[1], dtype=step.dtype)
    gram = step.T @ step
    gram = gram / (jnp.trace(gram) / len(gram) + 1e-20)
    square = gram @ gram
    bound = jnp.maximum(jnp.sum(square**2), 1) ** (1 / 4)  # On the largest eigenvalue.
    weight = (jnp.minimum((1 + 2 * bound) ** (1 / 4), STEEPEST) - 1) / 2

    def lift(gram: jax.Array, square: jax.Array) -> jax.Array:
        """From 1 + 2·weight at an eigenvalue of 0, to 1 at an eigenvalue of 1."""
        return identity + weight * (2 * identity - 4.5 * gram + 2.5 * square)

    first = lift(gram / bound, square / bound**2)
    gram = first @ gram @ first / bound
    return step @ (first @ lift(gram, gram @ gram) * (2 * jax.lax.rsqrt(1 + 2 * bound)))
