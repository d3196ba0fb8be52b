"""An exact quantile over a pytree, found by counting: no sort and no concatenation.

Positive floats are ordered like their bit patterns, so a search over patterns ends on an exact
order statistic. Each probe is one count per leaf, which keeps sharded leaves where they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.branching import branch
from ctagd_optax.common.trees import Tree

_LIMB = 2**16


class Count(NamedTuple):
    """`high`·2¹⁶ + `low`: an exact count that may pass int32."""

    high: jax.Array
    low: jax.Array

    def minus(self, other: "Count", dtype: jnp.dtype) -> jax.Array:
        """The difference as a float, which is exact wherever it is small."""
        low = self.low - other.low
        high = self.high - other.high + low // _LIMB
        return high.astype(dtype) * _LIMB + (low % _LIMB).astype(dtype)

    def value(self, dtype: jnp.dtype) -> jax.Array:
        return self.minus(Count(jnp.int32(0), jnp.int32(0)), dtype)


def count_true(flags: Tree) -> Count:
    high = low = jnp.int32(0)
    for leaf in jax.tree.leaves(flags):
        leaf = leaf.astype(jnp.uint8)
        counts = leaf.astype(jnp.uint32)
        if leaf.ndim and leaf.shape[-1] < _LIMB:
            # XLA stores the flags before it adds them, and narrow ones take a quarter of the time.
            counts = jnp.sum(leaf, -1, dtype=jnp.uint16).astype(jnp.uint32)
        # A leaf that could overflow its count is summed along its longest axis only.
        axis = None if leaf.size < 2**32 else counts.shape.index(max(counts.shape))
        counts = jnp.sum(counts, axis, dtype=jnp.uint32)
        high += jnp.sum(counts // _LIMB, dtype=jnp.int32)
        low += jnp.sum(counts % _LIMB, dtype=jnp.int32)
    return Count(high, low)


class Quantile(NamedTuple):
    value: jax.Array
    share_at_lower: jax.Array
    share_at_upper: jax.Array


class _Bracket(NamedTuple):
    """Bit patterns on both sides of the answer, each with its count less the wanted rank."""

    below: jax.Array
    above: jax.Array
    shortfall: jax.Array  # Negative.
    excess: jax.Array  # At least 0.
    interpolate: jax.Array


def clipped_quantile(
    values: Tree,
    q: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    skips_zeros: bool = False,
    default: ArrayLike = jnp.nan,
) -> Quantile:
    """`np.quantile(np.clip(values, lower, upper), q)` over all leaves, for 0 < lower ≤ upper.

    With `skips_zeros`, only positive entries count. With none, the quantile is `default`.
    """
    dtype = trees.wide_dtype(values)
    q, lower, upper = (jnp.asarray(x, dtype) for x in (q, lower, upper))

    leaves = [leaf for (leaf,) in trees.packed(values)]
    masks = leaves if skips_zeros else [None] * len(leaves)

    def is_under(leaf: jax.Array, mask: jax.Array | None, limit: jax.Array) -> jax.Array:
        passes = leaf.astype(dtype) <= limit
        return passes if mask is None else passes & (mask > 0)

    def count_up_to(pivot: jax.Array) -> Count:
        pairs = zip(leaves, masks, strict=True)
        return count_true([is_under(*pair, pivot) for pair in pairs])

    def largest(sign: jax.Array, limit: jax.Array, start: jax.Array) -> jax.Array:
        """Of `start` and the counted entries' sign·x up to `limit`."""
        # Each leaf waits for the one before, so that they share one temporary.
        for leaf, mask in zip(leaves, masks, strict=True):
            signed = sign * leaf.astype(dtype)
            kept = jnp.where(is_under(signed, mask, limit), signed, start)
            start = jnp.maximum(start, jnp.max(kept, initial=-jnp.inf))
        return start

    # Each loop here is over pivots or signs, so that its work on the leaves is compiled once.
    counts = jax.lax.map(
        count_up_to, jnp.stack([lower * jnp.inf, lower, jnp.nextafter(upper, -upper)])
    )
    counted, at_lower, under_upper = (Count(counts.high[i], counts.low[i]) for i in range(3))
    rank, fraction = _position(q, counted)
    size = counted.value(dtype)

    def search(_: object) -> tuple[jax.Array, jax.Array]:
        return _search(
            lambda pivot: count_up_to(pivot).minus(rank, dtype),
            (lower, at_lower.minus(rank, dtype)),
            (upper, counted.minus(rank, dtype)),
        )

    pivot, excess = branch(size > 0, search, (upper, jnp.ones_like(upper)))
    # Any excess means that the entries on both sides of the quantile are tied at the pivot.
    signs, starts = jnp.array([1, -1], dtype), jnp.stack([lower, -upper])
    boundary = jnp.where(pivot == upper, jnp.inf, pivot)
    limits = jnp.stack([boundary, -jnp.nextafter(boundary, boundary * jnp.inf)])
    below, minus_above = branch(
        excess == 0,
        lambda _: jax.lax.map(lambda x: largest(*x), (signs, limits, starts)),
        signs * pivot,
    )
    below, above = jnp.minimum(below, upper), -minus_above
    at_bounds = at_lower.value(dtype), counted.minus(under_upper, dtype)
    shares = (part / jnp.maximum(size, 1) for part in at_bounds)
    return Quantile(jnp.where(size > 0, below + fraction * (above - below), default), *shares)


def _position(q: jax.Array, size: Count) -> tuple[Count, jax.Array]:
    """The rank, from 1, of the entry at or before q·(size − 1), and the fraction left over.

    It is measured from the nearer end, so both ends are exact at any size.
    """
    last = size.value(q.dtype) - 1
    from_top = q > 0.5
    offset = jnp.where(from_top, q - 1, q) * last
    whole = jnp.floor(offset)
    high, low = (part.astype(jnp.int32) for part in jnp.divmod(whole, _LIMB))
    rank = Count(high + jnp.where(from_top, size.high, 0), low + jnp.where(from_top, size.low, 1))
    return rank, offset - whole


def _search(
    surplus_at: Callable[[jax.Array], jax.Array],
    lower: tuple[jax.Array, jax.Array],
    upper: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """A float at which the rising `surplus_at` is 0, or else the first at which it is positive.

    Takes and returns floats with their surplus. It interpolates, which suits smooth data; after a
    probe that fails to halve the miss, it bisects once.
    """
    dtype = lower[0].dtype
    bits = jnp.dtype(f"int{8 * dtype.itemsize}")

    def is_open(bracket: _Bracket) -> jax.Array:
        return (bracket.excess > 0) & (bracket.above - bracket.below > 1)

    def narrow(bracket: _Bracket) -> _Bracket:
        below, above, shortfall, excess, interpolate = bracket
        share = jnp.where(interpolate, shortfall / (shortfall - excess), 0.5)
        width = above - below
        probe = below + jnp.clip((share * width.astype(dtype)).astype(bits), 1, width - 1)
        surplus = surplus_at(probe.view(dtype))
        is_above = surplus >= 0
        return _Bracket(
            below=jnp.where(is_above, below, probe),
            above=jnp.where(is_above, probe, above),
            shortfall=jnp.where(is_above, shortfall, surplus),
            excess=jnp.where(is_above, surplus, excess),
            interpolate=~interpolate | (2 * abs(surplus) <= jnp.minimum(-shortfall, excess)),
        )

    above, excess = (jnp.where(lower[1] >= 0, *pair) for pair in zip(lower, upper, strict=True))
    start = _Bracket(lower[0].view(bits), above.view(bits), lower[1], excess, jnp.array(False))
    found = jax.lax.while_loop(is_open, narrow, start)
    return found.above.view(dtype), found.excess
