"""Sums over a whole tree, and Euclidean norms that neither overflow nor underflow.

Each takes trees of one structure and a function of their entries, not a computed tree, so that
small leaves are joined before any arithmetic and several sums share one pass over memory.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree, like

WORTH_AN_EXCHANGE = 2**20  # Sums over fewer entries share one exchange between devices.


class Norm(NamedTuple):
    """A norm as `scaled / scale`, which stays exact when the quotient would overflow."""

    scaled: jax.Array
    scale: jax.Array

    @property
    def value(self) -> jax.Array:
        return trees.saturate(self.scaled / self.scale)

    @property
    def is_finite(self) -> jax.Array:
        """Whether every entry of the tree was finite."""
        return jnp.isfinite(self.scaled)


class Squares(NamedTuple):
    """Squares at three scales, so that one of their sums is in range (Blue's algorithm)."""

    shrunk: jax.Array
    plain: jax.Array
    grown: jax.Array

    @classmethod
    def of(cls, entries: jax.Array) -> "Squares":
        # Saturating also stops XLA from taking the factor out of the square.
        powers = _exponents(entries)
        return cls._make(trees.saturate(entries * like(2.0**p, entries)) ** 2 for p in powers)

    @property
    def norm(self) -> Norm:
        """Once summed. `scaled` is near 1."""
        shrink, _, grow = _exponents(self.plain)
        cases = [jnp.isinf(self.plain), self.plain < 2.0 ** (-grow * 3 / 4)]
        size = jnp.sqrt(jnp.select(cases, [self.shrunk, self.grown], self.plain))
        exponent = jnp.select(cases, [jnp.int32(shrink), jnp.int32(grow)])
        limit = jnp.finfo(size.dtype).maxexp - 8
        whole = jnp.clip(exponent - jnp.frexp(jax.lax.stop_gradient(size))[1], -limit, limit)
        one = jnp.ones_like(size)
        return Norm(size * jnp.ldexp(one, whole - exponent), jnp.ldexp(one, whole))


def _exponents(entries: jax.Array) -> tuple[int, int, int]:
    """Of powers of two, which round nothing."""
    exponent = jnp.finfo(entries.dtype).maxexp * 11 // 16
    return -exponent, 0, exponent


def sum_of[Terms](terms: Callable[..., Terms], *operands: Tree) -> Terms:
    """Sums over all entries each term of `terms(*entries)`, which may be a tree of them."""
    dtype = trees.wide_dtype(operands)
    parts = trees.packed(*optax.tree.cast(trees.widen(operands), dtype))
    rows, totals = collections.defaultdict(list), []
    for leaves in parts or [(jnp.zeros(0, dtype),) * len(operands)]:
        flat, structure = jax.tree.flatten(terms(*leaves))
        flat = [like(term, leaves[0]) for term in flat]
        if _is_split(flat):
            totals.append(_sharded_sums(flat))
        elif flat[0].ndim < 2 or len(flat) == 1:
            totals.append(jnp.stack([term.sum() for term in flat]))
        else:
            for place, sums in enumerate(_row_sums(flat)):
                rows[place].append(sums.ravel())
    if rows:  # One kernel finishes the sums of all leaves.
        totals.append(jnp.stack([jnp.concatenate(each) for each in rows.values()]).sum(1))
    return jax.tree.unflatten(structure, jnp.stack(totals).sum(0))


def sums_by_leaf(terms: Callable[..., list[jax.Array]], *operands: Tree) -> jax.Array:
    """`sum_of` for each leaf: a row for each term, and a column for each leaf, or one of zeros."""
    alike = collections.defaultdict[Any, dict[int, Any]](dict)
    for place, leaves in enumerate(zip(*map(jax.tree.leaves, operands), strict=True)):
        is_small = leaves[0].size < trees.SMALL_LEAF
        alike[tuple(map(jax.typeof, leaves)) if is_small else place][place] = leaves
    columns = []
    for group in alike.values():
        if len(group) == 1:
            columns.append(jnp.stack(sum_of(terms, *next(iter(group.values()))))[:, None])
        else:
            stacked = jnp.stack(terms(*map(jnp.stack, zip(*group.values(), strict=True))))
            columns.append(stacked.sum(tuple(range(2, stacked.ndim))))
    if not columns:
        return jnp.stack(sum_of(terms, *operands))[:, None]
    joined = jnp.concatenate([x.astype(trees.wide_dtype(operands)) for x in columns], axis=1)
    return joined[:, np.argsort([place for group in alike.values() for place in group])]


def _is_split(tree: Tree) -> bool:
    mesh = trees.mesh_of(tree)
    return mesh is not None and (mesh.size > 1 or not mesh.are_all_axes_auto)


def _sharded_sums(terms: list[jax.Array]) -> jax.Array:
    small = terms[0].size < WORTH_AN_EXCHANGE
    joined = jnp.stack(terms if small else [term.sum() for term in terms])
    return joined.sum(tuple(range(1, joined.ndim)))


def _row_sums(terms: list[jax.Array]) -> list[jax.Array]:
    """On a CPU, XLA stores the terms of separate sums, and not those of a joint one.

    It adds those in order, though, which is accurate over a row but not over a whole leaf.
    """
    zeros, add = [like(0, terms[0])] * len(terms), functools.partial(jax.tree.map, jnp.add)
    return jax.lax.reduce(terms, zeros, add, [terms[0].ndim - 1])


def if_finite(term: jax.Array) -> jax.Array:
    """Leaves out of a sum what is not finite, as frozen weights may be."""
    return jnp.where(jnp.isfinite(term), term, 0)


def if_number(term: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(term), 0, term)


def all_finite(tree: Tree) -> jax.Array:
    return jnp.isfinite(largest(lambda entry: entry, jax.lax.stop_gradient(tree)))


def largest(term: Callable[..., jax.Array], *operands: Tree) -> jax.Array:
    """Of the absolute values, or 0 if there are none. NaN counts as infinite."""
    dtype = trees.wide_dtype(operands)
    peaks, squares = [jnp.zeros(1, dtype)], [jnp.zeros(1, dtype)]
    for leaves in trees.packed(*operands):
        entries = term(*leaves).astype(dtype)
        axis = None if _is_split(entries) or not entries.ndim else -1  # One kernel ends all rows.
        peaks.append(abs(entries).max(axis, initial=0).ravel())
        squares.append((entries * entries).sum(axis).ravel())  # A CPU's maximum can skip NaN.
    return jnp.where(jnp.isnan(jnp.concatenate(squares)), jnp.inf, jnp.concatenate(peaks)).max()


def norm(tree: Tree) -> Norm:
    return sum_of(Squares.of, tree).norm


def squared_gaps(left: jax.Array, right: jax.Array) -> Squares:
    return Squares.of(trees.saturate(if_number(left - right)))


def distance(left: Tree, right: Tree) -> jax.Array:
    return sum_of(squared_gaps, left, right).norm.value


def root(square: jax.Array) -> jax.Array:
    """The norm from a plain sum of squares: in float32 it is right only from 10⁻¹⁹ to 10¹⁹."""
    return trees.saturate(jnp.sqrt(square))


def mixed_rms(old: jax.Array, size: jax.Array, share: jax.Array) -> jax.Array:
    """A running root mean square, without the squares."""
    return trees.saturate(jnp.hypot(jnp.sqrt(1 - share) * old, jnp.sqrt(share) * like(size, old)))
