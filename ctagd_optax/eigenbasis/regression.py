"""CT-AGD's regression of the gradient on the weights, which measures curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MOST_LINES = 16


class Fit(NamedTuple):
    """Along each direction of a side."""

    centroid: jax.Array  # The running mean of a probe of the weights,
    gradient: jax.Array  # and of the gradient there.
    covariance: jax.Array
    variance: jax.Array


def probe(matrix: jax.Array) -> jax.Array:
    """A few evenly spaced columns, which are enough to measure curvature on."""
    columns = matrix.shape[-1]
    lines = min(max(columns // 32, 2), MOST_LINES, columns)
    # A strided slice would move the whole of a sharded matrix between devices.
    return matrix[..., : columns // lines * lines].reshape(*matrix.shape[:-1], lines, -1)[..., 0]


def slope(covariance: jax.Array, variance: jax.Array) -> jax.Array:
    """At least 0, and 0 where the weights have not moved."""
    has_moved = variance > 1e-24
    return jnp.where(has_moved, jnp.maximum(covariance, 0) / jnp.where(has_moved, variance, 1), 0)


def relative_slopes(covariance: jax.Array, variance: jax.Array, limit: float) -> jax.Array:
    """Each slope over that of all of them pooled; 1 where either is unknown."""
    pooled = slope(covariance.mean(), variance.mean())
    relative = slope(covariance, variance) / jnp.where(pooled > 0, pooled, 1)
    return jnp.where((pooled > 0) & (variance > 1e-24), jnp.clip(relative, 1 / limit, limit), 1)
