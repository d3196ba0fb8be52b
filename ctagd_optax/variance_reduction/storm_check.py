"""Whether STORM's corrections do more good than harm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like

SLACK = 1.25  # On the mean square of the residuals, and more while the pairs are few.


class StormCheck(NamedTuple):
    """A fresh gradient's residual, g − v, is its noise plus the estimate's error.

    Large corrections alone prove nothing, since they hold the true change in the gradient too.
    """

    baseline: jax.Array  # The RMS residual of momentum, just before this phase.
    pairs: jax.Array
    residual: jax.Array  # The RMS of ‖g − v‖ over this phase's pairs,
    correction: jax.Array  # and of ‖g(x_t) − g(x_{t−1})‖.

    @classmethod
    def start(cls, params: Tree) -> "StormCheck":
        return cls(*(jnp.zeros((), trees.wide_dtype(params)) for _ in cls._fields))

    def after_momentum(self, residual: jax.Array) -> "StormCheck":
        share = jnp.where(self.baseline > 0, like(0.1, residual), 1)
        return self._replace(baseline=norms.mixed_rms(self.baseline, residual, share))

    def after_pair(self, residual: jax.Array, correction: jax.Array) -> "StormCheck":
        share = 1 / (self.pairs + 1)
        return self._replace(
            pairs=self.pairs + 1,
            residual=norms.mixed_rms(self.residual, residual, share),
            correction=norms.mixed_rms(self.correction, correction, share),
        )

    def fails(self, momentum_beta: jax.Array, storm_beta: jax.Array) -> jax.Array:
        """Noise D in the corrections leaves an error of D²/2β_V in v, and momentum has β_S·σ²/2."""
        allowed = (self.baseline + 1e-30) * jnp.sqrt(momentum_beta * storm_beta)
        slack = jnp.sqrt(SLACK * (1 + 6 / jnp.maximum(self.pairs, 1)))
        is_worse = (self.residual > slack * self.baseline) | (self.correction > self.baseline / 3)
        return (self.correction > allowed) & is_worse
