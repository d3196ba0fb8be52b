"""The scales of the gradients: as a whole, and from one coordinate to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like

MEMORY = 5.0  # Gradient t has a weight of about t**(MEMORY − 1) in the mean squares.
SMALLEST = 1e-30  # A shorter gradient counts as zero.
FLOOR = 1e-10  # The largest ratio between two coordinates' step sizes is its inverse.
OUTLIER = 1e3


class Metric(NamedTuple):
    """An entry's running RMS is `size`·√`shares`: in that form, no square can overflow."""

    seen: jax.Array  # The gradients that were not zero.
    size: jax.Array  # The RMS of their norms.
    shares: Tree

    @classmethod
    def start(cls, params: Tree) -> "Metric":
        seen, size = (jnp.zeros((), trees.wide_dtype(params)) for _ in range(2))
        return cls(seen, size, trees.new_buffer(params))

    @property
    def limit(self) -> jax.Array:
        """The longest gradient to believe. It grows with the run, so that clipping's bias fades."""
        longest = trees.saturate(self.size * jnp.sqrt(self.seen + 100))
        return jnp.where(self.seen > 0, longest, jnp.inf)

    def began_with_an_outlier(self, size: jax.Array) -> jax.Array:
        """Nothing could limit the first gradient, so the second one judges it."""
        return (self.seen == 1) & (size > SMALLEST) & (size < self.size / OUTLIER)

    def observe(self, grads: Tree, size: jax.Array, flag: jax.Array) -> "Metric":
        """Takes in a finite gradient, whose norm is `size`."""
        flag &= size > SMALLEST
        count = jnp.where(self.began_with_an_outlier(size), 0, self.seen)
        # It must outlast the momentum, or an entry whose gradient stops would be blown up.
        share = jnp.clip(MEMORY / (count + 1), max=jnp.maximum(1 / (count + 1), 0.03))
        share = jnp.where(flag, share, 0)
        mean_size = norms.mixed_rms(self.size, size, share)
        unit = jnp.maximum(mean_size, SMALLEST)
        kept = jnp.where(flag, jnp.square(jnp.sqrt(1 - share) * _over(self.size, unit)), 1)

        def mix(old: jax.Array, grad: jax.Array) -> jax.Array:
            return like(kept, old) * old + _over(like(jnp.sqrt(share), old) * grad, unit) ** 2

        count = jnp.where(flag, count + 1, self.seen)
        return Metric(count, mean_size, jax.tree.map(mix, self.shares, grads))

    def direction(self, estimate: jax.Array, shares: jax.Array) -> jax.Array:
        """One leaf of the estimate over its RMS, held to 1 in case gradients have just grown."""
        relative = _over(estimate, jnp.maximum(self.size, SMALLEST))
        return jnp.clip(relative * jax.lax.rsqrt(shares + FLOOR**2), -1, 1)


def _over(leaf: jax.Array, size: jax.Array) -> jax.Array:
    """In two halves, since XLA would multiply by 1/size, which can underflow."""
    half = like(jax.lax.rsqrt(size), leaf)
    return leaf * half * half
