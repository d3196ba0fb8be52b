"""The rows or the columns of a matrix: their directions, and what is known along each.

A side of n directions has a basis of all n, of a leading few, or none, and then its directions are
the coordinates. Those that a basis leaves out share one value of each statistic. Every matrix that
is passed to a side has that side's directions on its first axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import blend, widen
from ctagd_optax.eigenbasis import turning
from ctagd_optax.eigenbasis.products import TINY, product
from ctagd_optax.eigenbasis.regression import Fit, probe, relative_slopes

MIN_RANK, MAX_RANK = 32, 1024
FLOOR = 5e-4  # Under a direction's relative size, to hide what rotating rounds off.
SPREAD = 64  # The most that the rest is stretched over a basis vector, which bfloat16 can resolve.
FIT_SHARE = 0.02  # Of the newest measurement of curvature.
CURVATURE_LIMIT = 4.0  # On a direction's over its matrix's, and on its inverse.


def rank(length: int, other: int) -> int:
    """How many directions get a basis vector, on a side of `length` that faces one of `other`."""
    is_whole = length <= min(max(other, 2 * MIN_RANK), 2 * MAX_RANK)
    return length if is_whole else min(max(min(length, other) // 2, MIN_RANK), MAX_RANK)


class Side(NamedTuple):
    fit: Fit
    size: Any = None  # Per direction, the gradient's mean square.
    basis: Any = None  # Q.
    image: Any = None  # CQ, where C is the gradient's second moment.

    @classmethod
    def start(cls, length: int, other: int, has_basis: bool, wide: str, narrow: str) -> "Side":
        lines, zeros = probe(jnp.zeros((length, other), wide)), jnp.zeros(length, wide)
        fit, vectors = Fit(lines, lines, zeros, zeros), rank(length, other)
        if not has_basis:
            return cls(fit)
        is_whole = vectors == length
        basis = jnp.eye(length, dtype=wide) if is_whole else _cosines(length, vectors, wide)
        return cls(fit, zeros, basis.astype(narrow), jnp.zeros_like(basis, narrow))

    @property
    def is_whole(self) -> bool:
        return self.basis is not None and self.basis.shape[0] == self.basis.shape[1]

    def whitening(self, damping: Any = 0) -> jax.Array:
        """ℓ^(−1/2), where ℓ is `size` over its mean. Damping evens it out, and keeps its effect."""
        if self.basis is None:
            return jnp.ones_like(self.fit.variance)
        size = (self.size + TINY) / (self.size.mean() + TINY)
        plain, damped = size + FLOOR, size + FLOOR + damping
        return jax.lax.rsqrt(damped * (jnp.mean(size / damped) / jnp.mean(size / plain)))

    def tuned(self, damping: jax.Array, power: jax.Array) -> jax.Array:
        """The whitening, with longer steps along the directions that it leaves flatter."""
        whitening, (*_, covariance, variance) = self.whitening(damping), self.fit
        if self.basis is None:
            return whitening
        tuning = relative_slopes(covariance * whitening, variance, CURVATURE_LIMIT) ** -power
        return whitening * tuning * jax.lax.rsqrt(jnp.mean(tuning**2))

    def split(self, factors: jax.Array) -> tuple[jax.Array, Any]:
        """The factors of the basis's vectors, and that of the rest."""
        if self.is_whole:
            return factors, 0
        return jnp.maximum(factors[: self.basis.shape[1]], factors[-1] / SPREAD), factors[-1]

    def rotated(self, matrix: jax.Array) -> jax.Array:
        if self.basis is None:
            return matrix
        return product(self.basis.T, matrix, self.basis.dtype)

    def scaled(self, matrix: jax.Array, factors: jax.Array) -> tuple[jax.Array, Any]:
        """`matrix`, with its part along each direction multiplied by that direction's factor.

        The result is an array and a number to multiply it by, which saves a pass over it.
        """
        if self.basis is None:
            return matrix, 1
        own, rest = self.split(factors)
        excess = own if self.is_whole else own / rest - 1
        within = product(widen(self.basis) * excess[None], self.rotated(matrix), matrix.dtype)
        return (within, 1) if self.is_whole else (matrix + within, rest)

    def whitened(self, matrix: jax.Array) -> tuple[jax.Array, Any]:
        """Up to a rotation, which saves a whole basis the way back."""
        if not self.is_whole:
            return self.scaled(matrix, self.whitening())
        stretched = widen(self.basis) * self.whitening()[None]
        return product(stretched.T, matrix, matrix.dtype), 1

    def diagonal(self, factors: jax.Array) -> jax.Array:
        """Of the matrix whose eigenvalue along each direction is that direction's factor."""
        if self.basis is None:
            return factors
        rest = 0 if self.is_whole else factors[-1]
        excess = factors[None, : self.basis.shape[1]] - rest
        return jnp.sum(widen(self.basis) ** 2 * excess, 1) + rest

    def observed(
        self, gradient: jax.Array, mean_square: jax.Array, share: jax.Array
    ) -> tuple["Side", jax.Array]:
        """Takes in `gradient`, at `mean_square`. Also returns its mean square once whitened.

        The other side has whitened it, which blows up a gradient in a direction that was idle.
        """
        if self.basis is None:
            return self, jnp.mean(widen(gradient) ** 2)
        within = self.rotated(gradient)
        squares = jnp.maximum(self._products(gradient, gradient, within, within), 0)
        weight = mean_square / (squares.mean() + TINY)
        image = widen(product(gradient, within.T, gradient.dtype)) * (weight / gradient.shape[1])
        side = self._replace(
            size=blend(self.size, weight * squares, share),
            image=blend(widen(self.image), image, share).astype(self.image.dtype),
        )
        return side, jnp.mean(squares * side.whitening() ** 2)

    def regressed(self, weights: jax.Array, gradient: jax.Array, share: jax.Array) -> "Side":
        """Takes in a probe of each. `share` is theirs in the means that they are measured from."""
        weights = jnp.where(abs(weights) < 1e15, weights, 0)  # A frozen one may hold anything.
        means = blend(self.fit[:2], (weights, widen(gradient)), share)
        moved, change = weights - means[0], widen(gradient) - means[1]
        one, other = self.rotated(moved), self.rotated(change)
        new = self._products(moved, change, one, other), self._products(moved, moved, one, one)
        return self._replace(fit=Fit(*means, *blend(self.fit[2:], new, FIT_SHARE)))

    def turned(self) -> "Side":
        if self.basis is None:
            return self
        vectors = self.basis.shape[1]
        basis, image = turning.turned(self.basis, self.image, self.size[:vectors], self.size[-1])
        size = jnp.maximum(jnp.sum(widen(basis) * image, 0), 0)
        size = jnp.maximum(self.with_the_rest(size, self.size.sum()), 0)
        return self._replace(size=size, basis=basis, image=image.astype(basis.dtype))

    def _products(self, left: jax.Array, right: jax.Array, *rotated: jax.Array) -> jax.Array:
        """Per direction, the mean product of two matrices' entries."""
        within = jnp.mean(widen(rotated[0]) * widen(rotated[1]), 1)
        return self.with_the_rest(within, jnp.sum(widen(left) * widen(right)) / left.shape[1])

    def with_the_rest(self, within: jax.Array, total: jax.Array) -> jax.Array:
        """Spreads what is left of `total` over the directions outside the basis."""
        rest = len(self.fit.variance) - len(within)
        if not rest:
            return within
        return jnp.concatenate([within, jnp.full(rest, (total - within.sum()) / rest)])


def _cosines(length: int, vectors: int, dtype: str) -> jax.Array:
    """The first vectors of the cosine transform, so that no coordinate starts outside the basis."""
    places, waves = jnp.arange(length)[:, None], jnp.arange(vectors)[None]
    phases = ((2 * places + 1) * waves % (4 * length)).astype(dtype)
    basis = jnp.cos(jnp.pi / (2 * length) * phases)
    return basis / jnp.linalg.norm(basis, axis=0, keepdims=True)
