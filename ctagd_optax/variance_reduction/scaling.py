"""Gradients and directions in units of their own, so that no problem's scale matters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like

SMALLEST = 1e-30  # A gradient with no larger entry counts as zero.
MEMORY = 5.0  # Gradient t has a weight of about t**(MEMORY − 1) in a mean square,
FASTEST = 0.03  # which must outlast the momentum, or an entry whose gradient stops would blow up.
LARGE, LASTING = 3.0, 4  # Times the usual size; and gradients in a row.
EPS = 1e-12


def newest_share(count: jax.Array) -> jax.Array:
    """Of gradient `count`, from 1, in a mean square."""
    return jnp.minimum(MEMORY / count, jnp.maximum(1 / count, FASTEST))


class GradientScale(NamedTuple):
    """A gradient's size is its largest entry."""

    seen: jax.Array  # The gradients that were finite and not zero.
    unit: jax.Array  # The smaller of the first two sizes, in case one was an outlier.
    usual: jax.Array  # The RMS of the sizes, in that unit.
    large_in_a_row: jax.Array

    @classmethod
    def start(cls, params: Tree) -> "GradientScale":
        return cls(*(jnp.array(x, trees.wide_dtype(params)) for x in (0, 1, 1, 0)))

    def after(self, size: jax.Array) -> tuple["GradientScale", jax.Array]:
        """Also returns the factor that clips the gradient. It is 0 for the very first.

        The limit grows with the run, so that clipping's bias fades.
        """
        counts, seen = jnp.isfinite(size) & (size > SMALLEST), self.seen + 1
        unit = jnp.select([seen == 1, seen == 2], [size, jnp.minimum(size, self.unit)], self.unit)
        relative = _in_units(size, unit)
        clipped = jnp.minimum(relative, self.usual * jnp.sqrt(seen + 100))
        usual = norms.mixed_rms(self.usual, clipped, newest_share(seen))
        large = jnp.where(relative > LARGE * self.usual, self.large_in_a_row + 1, 0)
        new = GradientScale(seen, unit, usual, large)
        factor = jnp.where(counts & (seen > 1), clipped / relative, 0)
        return trees.where(counts, new, self), factor

    @property
    def has_jumped(self) -> jax.Array:
        """A change in the data makes gradient after gradient large, and a heavy tail does not."""
        return self.large_in_a_row == LASTING

    def applied(self, grads: Tree, factor: jax.Array) -> Tree:
        return trees.each(_scaled, trees.widen(grads), given=(self.unit, factor))


def _scaled(grad: jax.Array, given: Any) -> jax.Array:
    unit, factor = given
    return jnp.where(factor > 0, _in_units(grad * factor, unit), 0)


def _in_units(value: jax.Array, unit: jax.Array) -> jax.Array:
    """In two halves, since XLA would multiply by 1/unit, which can underflow."""
    half = like(jax.lax.rsqrt(unit), value)
    return value * half * half


def mean_squares(old: Tree, grads: Tree, count: jax.Array, moves: jax.Array) -> Tree:
    shares = trees.zero_unless(moves, (newest_share(count), 1 / count))
    return trees.each(_mean_square, old, grads, given=shares)


def _mean_square(old: jax.Array, grad: jax.Array, shares: Any) -> jax.Array:
    """A weight with no gradient forgets slowly, or a sparse one would keep too few to settle."""
    return trees.blend(old, grad**2, jnp.where(grad == 0, shares[1], shares[0]))


@jax.jit
def over_rms(estimate: jax.Array, mean_square: jax.Array) -> jax.Array:
    """The default direction: Adam's, held to 1 in case gradients have just grown."""
    return jnp.clip(estimate * jax.lax.rsqrt(mean_square + EPS**2), -1, 1)
