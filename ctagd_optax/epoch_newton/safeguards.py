"""What the practical variant of CT-AGD watches, so that it never ruins its base's run.

The slope ⟨g_t, Δ_t⟩ says whether the last step fell short (negative) or went too far. It is
unbiased, since the noise in g_t is independent of Δ_t, and for a convex loss it bounds the change
in the loss from above. Longer steps are allowed only while the recent slopes are negative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like

SAMPLE_EVERY = 2  # Measuring every other step halves the memory traffic of the sums.
_DISCOUNT = 0.96  # Per measured step.
_OVERSHOOT_COSINE = 0.5
_NEWTON_SHARE = 0.25  # Of the distance that a random walk of the epoch's steps would cover.


class Safeguards(NamedTuple):
    slope: jax.Array  # The discounted sum of slopes.
    slope_error: jax.Array  # Its standard error, were the slopes pure noise.
    travel: jax.Array  # Per leaf: √(Σ‖Δ‖²) over the epoch.
    last_step: jax.Array  # Per leaf: the latest ‖Δ‖.

    @classmethod
    def start(cls, params: Tree) -> "Safeguards":
        dtype = trees.wide_dtype(params)
        leaves = max(len(jax.tree.leaves(params)), 1)  # Orbax cannot save an empty array.
        return cls(*(jnp.zeros(shape, dtype) for shape in [(), (), leaves, leaves]))

    @property
    def steps_fall_short(self) -> jax.Array:
        return self.slope < -self.slope_error

    def observe(
        self,
        order: InOrder,
        flag: jax.Array,
        grads: Tree,
        grad_norm: jax.Array,
        displacement: Callable[[], Tree],
    ) -> "Safeguards":
        """Measures the last step, in two parts, since XLA would store a Δ that two sums share."""
        steps = order.when(flag, lambda _: norms.leaf_norms(displacement()), self.last_step)

        def with_slope(_: Safeguards) -> Safeguards:
            products = jax.tree.map(lambda d, g: d * like(g, d), displacement(), grads)
            return self._add(norms.total(products), steps, grad_norm)

        return order.when(flag, with_slope, self)

    def _add(self, slope: jax.Array, steps: jax.Array, grad_norm: jax.Array) -> "Safeguards":
        # An unstable direction has taken over, so older slopes, however steep, are void.
        overshot = slope > _OVERSHOOT_COSINE * grad_norm * jnp.linalg.norm(steps)
        total = _DISCOUNT * self.slope + slope
        error = jnp.hypot(_DISCOUNT * self.slope_error, slope)
        is_void = (overshot & self.steps_fall_short) | ~jnp.isfinite(total + error)
        return Safeguards(
            slope=jnp.where(is_void, 0, total),
            slope_error=jnp.where(is_void, 0, error),
            travel=trees.saturate(jnp.hypot(self.travel, SAMPLE_EVERY**0.5 * steps)),
            last_step=steps,
        )

    def newton_shares(self, steps: Tree, epoch_length: jax.Array) -> jax.Array:
        """Per leaf, the share of its Newton step that may be taken.

        The limit comes from the steps really taken, so it follows the base's rate and loss scale.
        The last step has a say too, since a schedule may have dropped during the epoch.
        """
        limit = _NEWTON_SHARE * jnp.minimum(self.travel, jnp.sqrt(epoch_length) * self.last_step)
        lengths = norms.leaf_norms(steps)
        shares = norms.shares_within(lengths, limit)
        return jnp.where(
            self.steps_fall_short & (lengths < jnp.finfo(lengths.dtype).max), shares, 0
        )
