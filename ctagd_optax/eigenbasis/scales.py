"""The gradient's scale in a leaf's own coordinates, by row and by column; for a vector, Adam's.

Everything else sees the gradient over this scale, so the loss's own scale does not reach it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.eigenbasis.layout import Group

ABSURD = 100.0  # Times the recent peak.
FAINT = 0.1  # Times a matrix's RMS.
USUAL = 1.5  # The most that a gradient counts for at once, over the running RMS.


class Peak(NamedTuple):
    """The largest entry of recent gradients, by which an absurd one is told."""

    size: jax.Array
    clipped: jax.Array

    def after(self, largest: jax.Array, t: jax.Array) -> tuple["Peak", jax.Array]:
        """Also returns the size to give this gradient's `largest` entry.

        Each absurd gradient raises the peak, so those that recur are soon taken whole.
        """
        is_absurd = (largest / ABSURD > self.size) & (self.size > 0)
        usual = jnp.maximum(largest, jnp.where(t > 2, 0.999 * self.size, 0))
        peak = jnp.where(is_absurd, 10 * self.size, usual)
        size = jnp.where(is_absurd, self.size, largest)
        return Peak(peak, trees.count_if(is_absurd, self.clipped)), size


class Divisors(NamedTuple):
    """What normalizes a gradient: of each row, and relative to those, of each column."""

    rows: jax.Array
    columns: jax.Array
    excess: jax.Array  # Over `USUAL`, or 1.

    def held(self, gradient: jax.Array) -> jax.Array:
        return trees.widen(gradient) / (self.rows * self.excess) / self.columns


class Scales(NamedTuple):
    """Running RMS, as a column and as a row that broadcast against a stack of matrices."""

    rows: jax.Array
    columns: jax.Array

    @classmethod
    def start(cls, group: Group) -> "Scales":
        return cls(
            jnp.zeros((group.rows, 1), group.wide), jnp.zeros((1, group.columns), group.wide)
        )

    @classmethod
    def of(cls, gradient: jax.Array) -> "Scales":
        """Of one `gradient`, whose squares must not overflow."""
        return cls(
            abs(gradient) if gradient.shape[-1] == 1 else rms(gradient, -1), rms(gradient, -2)
        )

    def divisors(self, group: Group, eps: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """A side with a basis is left to it, but for the lines that are too faint for it to see."""
        rows, columns = self.rows + eps, self.columns + eps
        largest = jax.lax.stop_gradient(columns.max(-1, keepdims=True))
        whole = largest * rms(columns / largest, -1)
        rows, columns = (
            jnp.minimum(line / FAINT, whole) if has_basis else line
            for line, has_basis in zip((rows, columns), group.bases, strict=True)
        )
        return rows, trees.saturate(columns / whole)  # Or XLA would multiply a divisor by `whole`.

    def for_gradient(self, own: "Scales", group: Group, eps: jax.Array, t: jax.Array) -> Divisors:
        """For a gradient with its `own` scales.

        A scale that followed the gradient which it divides would shrink the rare large ones, and
        bias the run. So the gradient has a say only where it would outweigh all earlier ones.
        """
        say = jax.lax.rsqrt(jnp.minimum(t, 1000))
        known = Scales(
            *(
                jnp.maximum(jnp.where(t > 2, old, 0), say * new)
                for old, new in zip(self, own, strict=True)
            )
        )
        rows, columns = known.divisors(group, eps)
        length = own.rows / rows if group.columns == 1 else rms(own.rows / rows, -2)
        return Divisors(rows, columns, jnp.maximum(length / USUAL, 1))

    def mixed(self, new: "Scales", share: jax.Array) -> "Scales":
        return jax.tree.map(lambda old, new: norms.mixed_rms(old, new, share), self, new)


def rms(array: jax.Array, axis: int) -> jax.Array:
    square = jnp.mean(array**2, axis, keepdims=True)
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)  # Differentiable.
