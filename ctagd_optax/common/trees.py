"""Leaf-by-leaf arithmetic, in at least float32."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

Tree = Any

_SMALL_LEAF = 4096
_LEAVES_PER_FOLD = 8


def wide_dtype(tree: Tree) -> jnp.dtype:
    """float32, or float64 if a leaf has it: the dtype of sums, and of scalars about `tree`."""
    has_float64 = any(jnp.result_type(leaf) == jnp.float64 for leaf in jax.tree.leaves(tree))
    return jnp.dtype(jnp.float64 if has_float64 else jnp.float32)


def widen(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), tree)


def new_buffer(params: Tree) -> Tree:
    """Wide zeros with the shapes and shardings of `params`."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, wide_dtype(leaf)), params)


def new_count(value: ArrayLike = 0) -> jax.Array:
    return jnp.array(value, jnp.int32)


def like(value: ArrayLike, leaf: jax.Array) -> jax.Array:
    """`value` in the dtype of `leaf`, so that a tree of mixed dtypes keeps them."""
    return jnp.asarray(value, leaf.dtype)


def leading(scalar: jax.Array, leaf: jax.Array) -> jax.Array:
    """Lines a scalar of the state up with a leaf, when `pmap` or `vmap` has stacked both."""
    return jnp.expand_dims(scalar, range(jnp.ndim(scalar), jnp.ndim(leaf)))


def scale(factor: ArrayLike, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: like(factor, leaf) * leaf, tree)


def scale_leaves(factors: jax.Array, tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [scale(factors[i], x) for i, x in enumerate(leaves)])


def fold_small_leaves(combine: Callable[..., jax.Array], tree: Tree) -> list[jax.Array]:
    """The leaves, with small ones of one type combined entry by entry, ahead of a reduction.

    Reducing a small leaf takes several kernels, which cost more to build and launch than to run.
    """
    large: list[jax.Array] = []
    small: dict[object, list[jax.Array]] = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        (small[jax.typeof(leaf)] if leaf.size < _SMALL_LEAF else large).append(leaf)
    return large + [
        functools.reduce(combine, alike[start : start + _LEAVES_PER_FOLD])
        for alike in small.values()
        for start in range(0, len(alike), _LEAVES_PER_FOLD)
    ]


def minus(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a - like(b, a), widen(left), right)


def blend(mean: Tree, sample: Tree, share: ArrayLike) -> Tree:
    """(1 − share)·mean + share·sample, without rounding 1 − share when the share is tiny."""
    return jax.tree.map(
        lambda m, s: m - like(share, m) * m + like(share, m) * like(s, m), mean, sample
    )


def saturate(leaf: jax.Array) -> jax.Array:
    """Holds a value that overflowed at the largest finite one."""
    largest = jnp.finfo(leaf.dtype).max
    return jnp.clip(leaf, -largest, largest)


def as_updates(steps: Tree, grads: Tree, params: Tree) -> Tree:
    """Gives each step the wider of its gradient's and its param's dtype."""

    def cast(step: jax.Array, grad: jax.Array, param: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            return step.astype(jnp.promote_types(jnp.result_type(grad), jnp.result_type(param)))

    return jax.tree.map(cast, steps, grads, params)


def count_if(flag: ArrayLike, counter: jax.Array) -> jax.Array:
    return jnp.where(flag, optax.safe_increment(counter), counter)


def value_at(rate: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    return rate(count) if callable(rate) else rate
