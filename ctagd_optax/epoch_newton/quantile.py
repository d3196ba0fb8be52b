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
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree

_LIMB = 2**16
_Test = Callable[[jax.Array], jax.Array]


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
    weights: Tree = None,
    default: ArrayLike = jnp.nan,
) -> Quantile:
    """`np.quantile(np.clip(values, lower, upper), q)` over all leaves, for 0 < lower ≤ upper.

    If `weights` is given, only entries with a positive weight vote. With no voter, the
    quantile is `default`.
    """
    dtype = trees.wide_dtype(values)
    q, lower, upper = (jnp.asarray(x, dtype) for x in (q, lower, upper))

    leaves = jax.tree.leaves(values)
    masks = [None] * len(leaves) if weights is None else jax.tree.leaves(weights)

    def votes(leaf: jax.Array, mask: jax.Array | None, test: _Test) -> jax.Array:
        passes = test(leaf.astype(dtype))
        return passes if mask is None else passes & (mask > 0)

    def count(test: _Test) -> Count:
        return count_true([votes(*pair, test) for pair in zip(leaves, masks, strict=True)])

    def extreme(test: _Test, reduce: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
        # Each leaf waits for the one before, so that they share one temporary.
        for leaf, mask in zip(leaves, masks, strict=True):
            if leaf.size:
                kept = jnp.where(votes(leaf, mask, test), leaf.astype(dtype), start)
                start = reduce(jnp.stack([start, reduce(kept)]))
        return start

    order = InOrder()
    nothing = Count(jnp.int32(0), jnp.int32(0))
    voters = order.when(True, lambda _: count(lambda x: jnp.ones_like(x, bool)), nothing)
    at_lower = order.when(True, lambda _: count(lambda x: x <= lower), nothing)
    at_upper = order.when(True, lambda _: count(lambda x: x >= upper), nothing)
    rank, fraction = _position(q, voters)
    size = voters.value(dtype)

    def search(_: object) -> tuple[jax.Array, jax.Array]:
        return _search(
            lambda pivot: count(lambda x: x <= pivot).minus(rank, dtype),
            (lower, at_lower.minus(rank, dtype)),
            (upper, voters.minus(rank, dtype)),
        )

    pivot, excess = order.when(size > 0, search, (upper, jnp.ones_like(upper)))
    # Any excess means that the entries on both sides of the quantile are tied at the pivot.
    below = order.when(
        excess == 0,
        lambda _: extreme(lambda x: (x <= pivot) | (pivot == upper), jnp.max, lower),
        pivot,
    )
    above = order.when(excess == 0, lambda _: extreme(lambda x: x > pivot, jnp.min, upper), pivot)
    below = jnp.minimum(below, upper)
    shares = (part.value(dtype) / jnp.maximum(size, 1) for part in (at_lower, at_upper))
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
