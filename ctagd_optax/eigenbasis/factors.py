"""Eigentune's formulas, for one matrix.

The gradient's size along row direction i and column direction j is modelled as
S² = level·ℓ_i·r_j, and the curvature there as S·h·h_i·h_j, where h is the whole matrix's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import blend
from ctagd_optax.eigenbasis.sides import Side
from ctagd_optax.eigenbasis.spectrum import flattened

BAND = 10.0  # A gradient counts as at most this many times larger or smaller than the usual one.
OUTLIER = 100.0  # One that is this many times larger counts as a usual one.
DIRECTION_LIMITS = (1 / 4, 8.0)  # On h_i and h_j.


class Factors(NamedTuple):
    rows: Side
    columns: Side
    level: jax.Array
    unit: jax.Array  # The running geometric mean of the gradient's RMS; 0 until there is one.

    @classmethod
    def start(cls, rows: int, columns: int, dtype: jnp.dtype) -> "Factors":
        sides = Side.start(rows, columns, dtype), Side.start(columns, rows, dtype)
        return cls(*sides, jnp.zeros((), dtype), jnp.zeros((), dtype))

    def normalize(self, gradient: jax.Array, share: jax.Array) -> tuple["Factors", jax.Array]:
        """The gradient in `unit`s, held within the band, or zeros if it gets no `share`.

        Everything else is computed from this, so no scale of the loss and no outlier can harm it.
        """
        largest = jax.lax.stop_gradient(jnp.max(abs(gradient)))
        counts = (largest > 0) & (share > 0)
        largest = jnp.where(counts, jnp.clip(largest, 1e-37, 1e37), 1)
        gradient = jnp.where(counts, gradient / largest, 0)
        rms = jnp.sqrt(jnp.where(counts, jnp.mean(gradient**2), 1))
        unit = jnp.where(self.unit > 0, self.unit, largest * rms)
        ratio = jnp.clip(largest * rms / unit, 1e-18, OUTLIER)
        unit = jnp.where(counts, unit * jnp.minimum(ratio, BAND) ** share, self.unit)
        size = jnp.where(ratio < OUTLIER, jnp.clip(ratio, 1 / BAND, BAND), 1)
        return self._replace(unit=unit), gradient * (size / rms)

    def observe(self, gradient: jax.Array, share: jax.Array) -> "Factors":
        """Each side sees the gradient as whitened by the other, as in KL-Shampoo."""
        if gradient.shape[0] < gradient.shape[1]:  # The longer side may have no floor to speak of.
            return self._transposed().observe(gradient.T, share)._transposed()
        mean_square = jnp.mean(gradient**2)
        gradient = self.rows.rotated(self.columns.rotated(gradient.T).T)
        rows, _ = self.rows.observe(self.columns.whitened(gradient.T).T, mean_square, share)
        columns, squares = self.columns.observe(rows.whitened(gradient).T, mean_square, share)
        level = blend(self.level, jnp.mean(squares * columns.whitening**2), share)
        return Factors(rows, columns, level, self.unit)

    def measure(self, displacement: jax.Array, change: jax.Array, share: jax.Array) -> "Factors":
        """Regresses the `change` in the gradient, over S, on the weights' `displacement`."""
        change = self._scaled(change, self.rows.whitening, self.columns.whitening)
        return self._replace(
            rows=self.rows.regress(displacement, change, share),
            columns=self.columns.regress(displacement.T, change.T, share),
        )

    def turned(self) -> "Factors":
        return self._replace(rows=self.rows.turned(), columns=self.columns.turned())

    def direction(self, momentum: jax.Array, gain: jax.Array, power: jax.Array) -> jax.Array:
        """gain·(h_i·h_j)^(−power)·momentum / S, flattened, and with an RMS of at most 1."""

        def factors(side: Side) -> jax.Array:
            tuning = _relative_curvature(side) ** -power
            return side.whitening * tuning * jax.lax.rsqrt(jnp.mean(tuning**2))

        step = self._scaled(momentum, gain * factors(self.rows), factors(self.columns))
        # An entry that has never had a gradient stays put, whatever the basis mixes it with.
        return _capped(jnp.where(momentum == 0, 0, flattened(_capped(step))))

    def curvature(self) -> jax.Array:
        """The diagonal of the modelled Hessian, in the gradient's and the weights' own units."""
        rows, columns = (
            side.diagonal(_relative_curvature(side) / side.whitening)
            for side in (self.rows, self.columns)
        )
        whole = slope(self.rows.covariance.mean(), self.rows.variance.mean())
        return self.unit * jnp.sqrt(self.level) * whole * jnp.outer(rows, columns)

    def _scaled(self, matrix: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        rows = rows * jax.lax.rsqrt(self.level + 1e-18)
        return self.columns.scaled(self.rows.scaled(matrix, rows).T, columns).T

    def _transposed(self) -> "Factors":
        return self._replace(rows=self.columns, columns=self.rows)


def _capped(step: jax.Array) -> jax.Array:
    return step * jax.lax.rsqrt(jnp.maximum(jnp.mean(step**2), 1))


def slope(covariance: jax.Array, variance: jax.Array) -> jax.Array:
    """Of the regression: at least 0, and 0 where the weights have not moved."""
    has_moved = variance > 1e-24
    return jnp.where(has_moved, jnp.maximum(covariance, 0) / jnp.where(has_moved, variance, 1), 0)


def relative_slopes(
    covariance: jax.Array, variance: jax.Array, limits: tuple[float, float]
) -> jax.Array:
    """Each slope over that of all of them pooled; 1 where either is unknown."""
    pooled = slope(covariance.mean(), variance.mean())
    relative = slope(covariance, variance) / jnp.where(pooled > 0, pooled, 1)
    return jnp.where((pooled > 0) & (variance > 1e-24), jnp.clip(relative, *limits), 1)


def _relative_curvature(side: Side) -> jax.Array:
    return relative_slopes(side.covariance, side.variance, DIRECTION_LIMITS)
