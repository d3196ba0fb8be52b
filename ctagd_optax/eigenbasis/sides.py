"""The rows or the columns of a matrix: their directions, and what is known along each.

A side of n directions has a basis of all n, of a leading few, or none, and then its directions are
the coordinates. Those that a basis leaves out share one value of each statistic. Every matrix that
is passed to a side has that side's directions on its first axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import blend
from ctagd_optax.eigenbasis import turning

MIN_RANK, MAX_RANK = 32, 1024


def rank(length: int, other: int) -> int:
    """How many directions get a basis vector, on a side of `length` that faces one of `other`."""
    is_vocabulary = length > 30_000 or length > max(MAX_RANK, 12 * other)
    if is_vocabulary or min(length, other) == 1:
        return 0
    leading = min(max(other, MIN_RANK), MAX_RANK)
    return length if length <= 2 * leading else leading


class Side(NamedTuple):
    size: jax.Array  # Per direction, the gradient's mean square.
    covariance: jax.Array  # Of the displacement and the whitened gradient.
    variance: jax.Array  # Of the displacement.
    basis: jax.Array | None  # Q.
    moment: jax.Array | None  # C, the gradient's second moment within the basis.
    sketch: jax.Array | None  # If Q is partial, the whole second moment times Q since it turned.

    @classmethod
    def start(cls, length: int, other: int, dtype: jnp.dtype) -> "Side":
        size, covariance, variance = (jnp.zeros(length, dtype) for _ in range(3))
        vectors = rank(length, other)
        if not vectors:
            return cls(size, covariance, variance, None, None, None)
        moment = jnp.zeros((vectors, vectors), dtype)
        if vectors == length:
            return cls(size, covariance, variance, jnp.eye(length, dtype=dtype), moment, None)
        basis = _cosines(length, vectors, dtype)
        return cls(size, covariance, variance, basis, moment, jnp.zeros_like(basis))

    @property
    def whitening(self) -> jax.Array:
        """ℓ^(−1/2), where ℓ is `size` over its mean. The floor hides what rotating rounds off."""
        floor = 1e-12 if self.basis is None else 1e-4
        return jax.lax.rsqrt((self.size + 1e-18) / (self.size.mean() + 1e-18) + floor)

    def scaled(self, matrix: jax.Array, factors: jax.Array) -> jax.Array:
        """`matrix`, with its part along each direction multiplied by that direction's factor."""
        if self.basis is None:
            return factors[:, None] * matrix
        if self.sketch is None:
            return (self.basis * factors[None]) @ self.basis.T @ matrix
        excess = factors[: self.basis.shape[1], None] - factors[-1]
        return self.basis @ (excess * (self.basis.T @ matrix)) + factors[-1] * matrix

    def rotated(self, matrix: jax.Array) -> jax.Array:
        """`matrix` in a whole basis, where scaling it takes no products; else as it is."""
        return self.basis.T @ matrix if self.basis is not None and self.sketch is None else matrix

    def whitened(self, rotated: jax.Array) -> jax.Array:
        if self.sketch is None:
            return self.whitening[:, None] * rotated
        return self.scaled(rotated, self.whitening)

    def diagonal(self, factors: jax.Array) -> jax.Array:
        """The diagonal of the matrix that `scaled` multiplies by."""
        if self.basis is None:
            return factors
        rest = 0 if self.sketch is None else factors[-1]
        return self.basis**2 @ (factors[: self.basis.shape[1]] - rest) + rest

    def observe(
        self, gradient: jax.Array, mean_square: jax.Array, share: jax.Array
    ) -> tuple["Side", jax.Array]:
        """Takes in a rotated `gradient`, at `mean_square`. Also returns its squares per direction.

        The other side has whitened it, which blows up a gradient in a direction that was idle.
        """
        columns = gradient.shape[1]
        moment, sketch = self.moment, self.sketch
        if self.basis is None:
            squares = self._products(gradient, gradient)
        elif sketch is None:
            moment = gradient @ gradient.T / columns
            squares = jnp.maximum(jnp.diagonal(moment), 0)
        else:
            within = self.basis.T @ gradient
            moment, sketch = within @ within.T / columns, gradient @ within.T / columns
            total = jnp.sum(gradient**2) / columns
            squares = jnp.maximum(self._with_the_rest(jnp.diagonal(moment), total), 0)
        weight = mean_square / (squares.mean() + 1e-18)
        new = jax.tree.map(lambda x: weight * x, (squares, moment, sketch))
        size, moment, sketch = blend((self.size, self.moment, self.sketch), new, share)
        return self._replace(size=size, moment=moment, sketch=sketch), squares

    def regress(self, displacement: jax.Array, change: jax.Array, share: jax.Array) -> "Side":
        new = self._products(displacement, change), self._products(displacement, displacement)
        covariance, variance = blend((self.covariance, self.variance), new, share)
        return self._replace(covariance=covariance, variance=variance)

    @jax.default_matmul_precision("highest")  # An accelerator's default would blur the basis.
    def turned(self) -> "Side":
        if self.basis is None or self.moment is None:
            return self
        basis, sketch = self.basis, self.sketch
        if sketch is not None:
            basis = turning.power_step(basis, sketch, jnp.diagonal(self.moment))
            sketch = jnp.zeros_like(sketch)
        rotation = turning.jacobi_rotation(self.moment)
        moment = rotation.T @ self.moment @ rotation
        return self._replace(
            size=self.size.at[: len(moment)].set(jnp.maximum(jnp.diagonal(moment), 0)),
            basis=turning.polished(basis @ rotation),
            moment=moment,
            sketch=sketch,
        )

    def _products(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """Per direction, the mean product of the two matrices' entries."""
        if self.basis is None:
            return jnp.mean(left * right, 1)
        within = jnp.mean((self.basis.T @ left) * (self.basis.T @ right), 1)
        return self._with_the_rest(within, jnp.sum(left * right) / left.shape[1])

    def _with_the_rest(self, within: jax.Array, total: jax.Array) -> jax.Array:
        """Spreads what is left of `total` over the directions outside the basis."""
        rest = len(self.size) - len(within)
        if not rest:
            return within
        return jnp.concatenate([within, jnp.full(rest, (total - within.sum()) / rest)])


def _cosines(length: int, vectors: int, dtype: jnp.dtype) -> jax.Array:
    """The first vectors of the cosine transform, so that no coordinate starts outside the basis."""
    places, waves = jnp.arange(length)[:, None], jnp.arange(vectors)[None]
    phases = ((2 * places + 1) * waves % (4 * length)).astype(dtype)
    basis = jnp.cos(jnp.pi / (2 * length) * phases)
    return basis / jnp.linalg.norm(basis, axis=0, keepdims=True)
