"""Turning a basis towards the eigenvectors of a second moment, with matrix products only."""

import jax
import jax.numpy as jnp

PULL = 2.0  # The sketch covers only the latest gradients, so it understates the tilt that is due.


def jacobi_rotation(moment: jax.Array) -> jax.Array:
    """An orthogonal W that brings WᵀCW nearer to diagonal: all of Jacobi's rotations at once.

    Each angle is damped by how strongly its two directions are coupled to all the others.
    """
    identity = jnp.eye(len(moment), dtype=moment.dtype)
    moment = (moment + moment.T) / 2  # Or rounding would make the angles not quite skew.
    moment = moment / (jnp.trace(moment) / len(moment) + 1e-30)
    coupling, size = moment * (1 - identity), jnp.maximum(jnp.diagonal(moment), 0)[:, None] + 1e-6
    product, gap = size * size.T, size.T - size
    crowding = jnp.sum(coupling**2 / product, 1, keepdims=True)
    angles = coupling * gap / (gap**2 + product * (crowding + crowding.T) / 4 + 1e-18)
    return _tilted(identity, angles)


def power_step(basis: jax.Array, sketch: jax.Array, sizes: jax.Array) -> jax.Array:
    """Tilts a basis Q of a subspace towards the leading one, given the sketch CQ and diag(QᵀCQ)."""
    outside = sketch - basis @ (basis.T @ sketch)
    lengths = jnp.sqrt(sizes**2 + jnp.sum(outside**2, 0) + (1e-3 * sizes.mean()) ** 2 + 1e-24)
    return _tilted(basis, PULL * outside / lengths[None])


def polished(basis: jax.Array) -> jax.Array:
    """One Newton–Schulz step, which squares the distance from orthogonality."""
    return 1.5 * basis - 0.5 * basis @ (basis.T @ basis)


def _tilted(basis: jax.Array, tilt: jax.Array) -> jax.Array:
    """(Q + E)(I + EᵀE)^(−1/2), orthogonal when QᵀE is skew, with E's norm held to 1."""
    square = tilt.T @ tilt
    fourth = square @ square
    # A bound, since an estimate that fell short of the spectral norm would make the polish diverge.
    norm = jnp.maximum(1, jnp.sum(fourth**2)) ** (1 / 8)
    identity = jnp.eye(len(square), dtype=square.dtype)
    inverse_root = 0.9975 * identity - 0.4358 * square / norm**2 + 0.1475 * fourth / norm**4
    return polished((basis + tilt / norm) @ inverse_root)
