"""Eigentune's formulas, for one tall matrix.

The gradient's size along row direction i and column direction j is modelled as S² = level·ℓ_i·r_j,
and the curvature there as S·h·h_i·h_j, where h is the whole matrix's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import blend, widen
from ctagd_optax.eigenbasis.layout import Group
from ctagd_optax.eigenbasis.products import TINY, product
from ctagd_optax.eigenbasis.regression import probe, slope
from ctagd_optax.eigenbasis.sides import Side
from ctagd_optax.eigenbasis.spectrum import flattening

DRIFT_SHARE = 0.02
DAMPING = 0.2  # Per unit of drift beyond twice that of noise.


class Sample(NamedTuple):
    """What the factors see of one update."""

    gradient: jax.Array
    weights: Sequence[jax.Array]  # A probe of them, and one of their transpose.
    persistence: jax.Array  # The gradient's mean square, if its long mean came of noise alone.


class Factors(NamedTuple):
    rows: Side
    columns: Side
    level: jax.Array  # The running mean square of the whitened gradient,
    power: jax.Array  # and of the gradient.
    drift: jax.Array  # The running logarithm of `persistence` over `power`.

    @classmethod
    def start(cls, group: Group) -> "Factors":
        rows = Side.start(group.rows, group.columns, group.bases[0], group.wide, group.narrow)
        columns = Side.start(group.columns, group.rows, group.bases[1], group.wide, group.narrow)
        return cls(rows, columns, *jnp.zeros(3, group.wide))

    def observed(self, sample: Sample, share: jax.Array, slow_share: jax.Array) -> "Factors":
        """Each side sees the gradient as whitened by the other, as in KL-Shampoo."""
        gradient = sample.gradient
        power = jnp.mean(widen(gradient) ** 2)
        rows, _ = self.rows.observed(self.columns.whitened(gradient.T)[0].T, power, share)
        whitened, unit = rows.whitened(gradient)
        columns, level = self.columns.observed(whitened.T, power, share)
        level, power = blend((self.level, self.power), (unit**2 * level, power), share)
        drift = jnp.log(jnp.clip(sample.persistence / (power + TINY), 0.1, 50))
        rows = rows.regressed(sample.weights[0], probe(gradient), slow_share)
        if gradient.shape[1] > 1:
            columns = columns.regressed(sample.weights[1], probe(gradient.T), slow_share)
        return Factors(rows, columns, level, power, blend(self.drift, drift, DRIFT_SHARE))

    def turned(self) -> "Factors":
        return self._replace(rows=self.rows.turned(), columns=self.columns.turned())

    @property
    def stretch(self) -> jax.Array:
        """With this factor, whitening keeps the gradient's mean length."""
        return jnp.sqrt((self.power + TINY) / (self.level + TINY))

    def regression(self) -> tuple[jax.Array, jax.Array]:
        """The whitened gradient's covariance with the weights, and their variance.

        A side's fit can be whitened on that side; the other's shows what its own whitening adds.
        """

        def whitened(side: Side) -> tuple[jax.Array, jax.Array]:
            covariance = side.fit.covariance
            own, plain = (
                jnp.maximum(x.mean(), 0) for x in (covariance * side.whitening(), covariance)
            )
            return own, jnp.clip(own / (plain + TINY), 0.05, 20)

        (rows, by_rows), (columns, by_columns) = whitened(self.rows), whitened(self.columns)
        variance = self.rows.fit.variance.mean() + self.columns.fit.variance.mean()
        return self.stretch * (rows * by_columns + columns * by_rows), variance

    def direction(self, momentum: jax.Array, gain: jax.Array, power: jax.Array) -> jax.Array:
        """gain·(h_i·h_j)^(−power)·momentum / S, flattened, with no row's or column's RMS over 1.

        A gradient that keeps its direction for long is no noise to be whitened: the rate is too
        low to follow it. Then whitening and flattening fade, and the step goes where it points.
        """
        damping = DAMPING * jnp.maximum(jnp.exp(self.drift) - 2, 0)
        momentum, unit = self.rows.scaled(momentum, self.rows.tuned(damping, power))
        factors = gain * unit * self.stretch * self.columns.tuned(damping, power)
        if self.columns.basis is None:
            step = widen(momentum) * factors[None]
        else:
            step = _flattened(momentum, self.columns, factors, 1 / (1 + damping))
        longest = jnp.maximum(jnp.mean(step**2, 1)[:, None], jnp.mean(step**2, 0)[None])
        return step * jax.lax.rsqrt(jnp.maximum(longest, 1))

    def curvature(self) -> jax.Array:
        """The diagonal of a Kronecker model of the Hessian, for the gradient that it has seen.

        The rows' slopes include the curvature of the columns that they were measured on.
        """
        rows, columns = (s.diagonal(slope(*s.fit[2:])) for s in (self.rows, self.columns))
        if len(columns) == 1:
            return rows[:, None]
        included = slope(*(probe(self.columns.diagonal(x)).sum() for x in self.columns.fit[2:]))
        return jnp.outer(rows, slope(columns, included))


def _flattened(matrix: jax.Array, side: Side, factors: jax.Array, share: jax.Array) -> jax.Array:
    """Scales the columns and flattens within their basis, as one product with a small matrix."""
    narrow, (own, rest) = matrix.dtype, side.split(factors)
    identity = jnp.eye(len(own), dtype=own.dtype)
    within = product(matrix, side.basis, narrow)
    gram = own[:, None] * widen(product(within.T, within, narrow)) * own[None]
    mixing = own[:, None] * blend(identity, flattening(gram, narrow), share) - rest * identity
    back = product(mixing, side.basis.T, narrow)
    step = widen(product(within, back, narrow))
    return step if side.is_whole else step + rest * widen(matrix)
