"""How far centroid Newton's regression can be trusted, as judged by the epoch's gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.regression import Regression

NOISY = 2.0  # Noise keeps the recent gradients at least this many times longer than ḡ,
LASTING = 0.6  # and at least this share of the epoch's: it does not die away like an oscillation.
EXACT = 1e-4  # The share of the gradients' mean square that the fit may leave unexplained.


class GradientSizes(NamedTuple):
    """Root mean squares of the norms of the gradients in the regression."""

    samples: jax.Array
    overall: jax.Array  # With the regression's weights.
    recent: jax.Array  # Over about the last tenth.

    @classmethod
    def start(cls, params: Tree) -> "GradientSizes":
        dtype = trees.wide_dtype(params)
        return cls(trees.new_count(), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def observe(self, size: jax.Array, share: jax.Array) -> "GradientSizes":
        samples = trees.count_if(True, self.samples)
        recent_share = 10 / like(jnp.maximum(samples, 10), share)
        after = GradientSizes(
            samples,
            norms.mixed_rms(self.overall, size, share),
            norms.mixed_rms(self.recent, size, recent_share),
        )
        return trees.where(share > 0, after, self)


def confidence(fit: Regression, sizes: GradientSizes) -> tuple[jax.Array, jax.Array]:
    """The share of the Newton step that the fit supports, and whether it is exact.

    The share is 1 for an exact fit, R⁴ under noise, and else 0. Where the slopes explain little,
    the Hessian is far from diagonal or hidden by noise, and a diagonal step can overshoot along its
    sharp directions by any factor. On a smooth path with no noise, they explain much by accident.
    """

    def share_of_mean_square(entries: jax.Array) -> jax.Array:
        return (entries / like(sizes.overall, entries)) ** 2

    def explained(mean: jax.Array, covariance: jax.Array, variance: jax.Array) -> list[jax.Array]:
        spread = jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))
        return [share_of_mean_square(mean), share_of_mean_square(covariance / spread)]

    by_mean, by_slope = norms.sum_of(explained, fit.gradient, fit.covariance, fit.variance)
    is_exact = abs(1 - by_mean - by_slope) < EXACT
    is_noisy = sizes.recent / sizes.overall > jnp.maximum(NOISY * jnp.sqrt(by_mean), LASTING)
    r_squared = jnp.minimum(by_slope / (1 - by_mean), 1)
    has_residual = sizes.samples > 2  # A line fits any two points.
    is_exact, is_noisy = is_exact & has_residual, is_noisy & has_residual
    return jnp.select([is_exact, is_noisy], [1, r_squared**2], 0), is_exact
