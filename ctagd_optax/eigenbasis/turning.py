"""Turning a basis Q towards the leading eigenvectors of a second moment C, by products alone."""

import functools

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.eigenbasis import products


def turned(
    basis: jax.Array, image: jax.Array, sizes: jax.Array, rest: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The new Q and CQ, from Q, CQ, diag(QᵀCQ) and the eigenvalue of what Q leaves out."""
    product = functools.partial(
        products.product, narrow=basis.dtype, result=trees.wide_dtype(basis)
    )
    length, rank = basis.shape
    moment = product(basis.T, image)
    tilt = product(basis, _jacobi_angles(moment, sizes))
    if rank < length:  # A step of the power method.
        outside = trees.widen(image) - product(basis, moment)
        squares = sizes**2 + jnp.sum(outside**2, 0) + (1e-3 * sizes.mean()) ** 2 + 1e-24
        tilt += outside * jax.lax.rsqrt(squares)[None]
    new = _tilted(basis, tilt)
    rotation = product(basis.T, new)
    if rank == length:
        return new, product(image, rotation)
    return new, product(
        trees.widen(image) - rest * trees.widen(basis), rotation
    ) + rest * trees.widen(new)


def _jacobi_angles(moment: jax.Array, sizes: jax.Array) -> jax.Array:
    """Of all pairs at once, each damped by how strongly its directions are coupled to others."""
    unit = sizes.mean() + products.TINY
    coupling = (moment + moment.T) / (2 * unit) * (1 - jnp.eye(len(sizes), dtype=sizes.dtype))
    size = sizes[:, None] / unit + 1e-6
    both, gap = size * size.T, size.T - size
    crowding = jnp.sum(coupling**2 / both, 1, keepdims=True)
    return coupling * gap / (gap**2 + both * (crowding + crowding.T) / 4 + 1e-18)


def _tilted(basis: jax.Array, tilt: jax.Array) -> jax.Array:
    """(Q + E)(I + EᵀE)^(−1/2), orthogonal when QᵀE is skew, with E's norm held to 1."""
    product = functools.partial(
        products.product, narrow=basis.dtype, result=trees.wide_dtype(basis)
    )
    square = product(tilt.T, tilt)
    fourth = product(square, square)
    # A bound, since an estimate that fell short of the spectral norm would make the polish diverge.
    norm = jnp.maximum(1, jnp.sum(fourth**2)) ** (1 / 8)
    identity = jnp.eye(len(square), dtype=square.dtype)
    inverse_root = 0.9975 * identity - 0.4358 * square / norm**2 + 0.1475 * fourth / norm**4
    new = product(trees.widen(basis) + tilt / norm, inverse_root, result=basis.dtype)
    for _ in range(1 if basis.dtype == jnp.bfloat16 else 2):  # Newton–Schulz squares the error.
        correction = product(new, product(new.T, new) - identity)
        new = (trees.widen(new) - correction / 2).astype(basis.dtype)
    return new
