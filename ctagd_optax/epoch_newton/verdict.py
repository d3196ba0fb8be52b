"""Whether centroid Newton's point beats the base's last iterate, as judged by the gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.regression import Regression

_NOISY = 2.0  # Noise keeps the recent gradients at least this many times longer than ḡ,
_LASTING = 0.6  # and at least this share of the epoch's: it does not die away like an oscillation.
_EXACT = 1e-4  # The share of the gradients' mean square that the fit may leave unexplained.


class GradientSizes(NamedTuple):
    """Root mean squares of the norms of the gradients in the regression."""

    samples: jax.Array
    overall: jax.Array  # With the regression's weights.
    recent: jax.Array  # Over about the last tenth.

    @classmethod
    def start(cls, params: Tree) -> "GradientSizes":
        dtype = trees.wide_dtype(params)
        return cls(trees.new_count(), jnp.zeros((), dtype), jnp.zeros((), dtype))

    def add(self, flag: jax.Array, size: jax.Array, share: jax.Array) -> "GradientSizes":
        def mix(old: jax.Array, share: jax.Array) -> jax.Array:
            new = jnp.hypot(jnp.sqrt(1 - share) * old, jnp.sqrt(share) * like(size, old))
            return jnp.where(flag, trees.saturate(new), old)

        samples = trees.count_if(flag, self.samples)
        recent_share = 10 / like(jnp.maximum(samples, 10), share)
        return GradientSizes(samples, mix(self.overall, share), mix(self.recent, recent_share))


class Verdict(NamedTuple):
    """If neither holds, the base is making clean progress, and an average would only lag."""

    is_noisy: jax.Array
    is_exact: jax.Array  # The loss is a diagonal quadratic as far as the gradients can tell.
    confidence: jax.Array  # The share of the Newton step to take.

    @property
    def moves(self) -> jax.Array:
        return self.is_noisy | self.is_exact


def judge(fit: Regression, sizes: GradientSizes) -> Verdict:
    if jnp.ndim(sizes.overall):  # A state that `pmap` or `vmap` has stacked.
        return jax.vmap(judge)(fit, sizes)

    def share_of_mean_square(tree: Tree) -> jax.Array:
        return norms.total(jax.tree.map(lambda x: (x / like(sizes.overall, x)) ** 2, tree))

    def explained(covariance: jax.Array, variance: jax.Array) -> jax.Array:
        return covariance / jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))

    by_mean = share_of_mean_square(fit.gradient)
    by_slope = share_of_mean_square(jax.tree.map(explained, fit.covariance, fit.variance))
    is_noisy = sizes.recent / sizes.overall > jnp.maximum(_NOISY * jnp.sqrt(by_mean), _LASTING)
    is_exact = abs(1 - by_mean - by_slope) < _EXACT
    has_residual = sizes.samples > 2  # A line fits any two points.
    # Where the slopes explain little, the Hessian is far from diagonal or hidden by noise, and a
    # diagonal step can overshoot along its sharp directions by any factor.
    confidence = jnp.where(is_noisy, jnp.minimum(by_slope / (1 - by_mean), 1) ** 2, 0)
    return Verdict(
        is_noisy=is_noisy & ~is_exact & has_residual,
        is_exact=is_exact & has_residual,
        confidence=jnp.where(is_exact, 1, confidence),
    )
