"""Leaf-by-leaf arithmetic, in at least float32."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

type Tree = Any

SMALL_LEAF = 2**14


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


def each(formula: Callable[..., jax.Array], *trees: Tree, given: Tree) -> Tree:
    """`formula(*leaves, given)` for each leaf, with the numbers `given` in the first one's dtype.

    It is traced once for each shape, which counts on a tree of many leaves.
    """
    return jax.tree.map(functools.partial(_on_a_leaf, formula, given), *trees)


@functools.partial(jax.jit, static_argnums=0)
def _on_a_leaf(formula: Callable[..., jax.Array], given: Tree, *leaves: jax.Array) -> jax.Array:
    def cast(number: jax.Array) -> jax.Array:
        return number if jnp.result_type(number) == jnp.bool_ else like(number, leaves[0])

    return formula(*leaves, jax.tree.map(cast, given))


def where(flag: ArrayLike, new: Tree, old: Tree) -> Tree:
    """`new` if `flag` is true, else `old`; always with the dtypes of `old`."""
    return jax.tree.map(lambda n, o: o if n is o else jnp.where(flag, like(n, o), o), new, old)


def zero_unless(flag: ArrayLike, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(flag, leaf, 0), tree)


def scale(factor: ArrayLike, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: like(factor, leaf) * leaf, tree)


def mesh_of(tree: Tree) -> jax.sharding.AbstractMesh | None:
    """The mesh over which leaves may be sharded. Inside `shard_map` there is none."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not (mesh.empty or mesh.are_all_axes_manual)), None)


def packed(*trees: Tree) -> list[tuple[jax.Array, ...]]:
    """The trees' leaves side by side, with the small ones joined end to end, ahead of a reduction.

    Reducing a small leaf takes several kernels, which cost more to build and launch than to run.
    Joining sharded leaves would gather them, so those of one shape are stacked, and share one
    exchange between the devices.
    """
    apart, small = [], collections.defaultdict[Any, list[Any]](list)
    for leaves in zip(*map(jax.tree.leaves, widen(trees)), strict=True):
        if leaves[0].size >= SMALL_LEAF:
            apart.append(leaves)
        elif mesh_of(leaves):
            small[tuple(map(jax.typeof, leaves))].append([leaf[None] for leaf in leaves])
        else:
            small[tuple(leaf.dtype for leaf in leaves)].append([leaf.ravel() for leaf in leaves])
    return apart + [
        tuple(map(jnp.concatenate, zip(*alike, strict=True))) for alike in small.values()
    ]


def minus(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(lambda a, b: gap(a, like(b, a)), widen(left), right)


@jax.jit
def gap(left: jax.Array, right: jax.Array) -> jax.Array:
    """left − right, and 0 for a frozen entry that is infinite."""
    return jnp.where(left == right, 0, left - right)


def blend(mean: Tree, sample: Tree, share: ArrayLike) -> Tree:
    """(1 − share)·mean + share·sample, without rounding 1 − share when the share is tiny."""
    return each(_blended, mean, sample, given=share)


def _blended(mean: jax.Array, sample: jax.Array, share: jax.Array) -> jax.Array:
    return mean - like(share, mean) * mean + like(share, mean) * like(sample, mean)


def approach(mean: Tree, point: Tree, share: ArrayLike) -> Tree:
    """`blend` for weights: one that never moves is exactly its own mean, even if infinite."""
    return each(_approached, mean, point, given=share)


def _approached(old: jax.Array, new: jax.Array, share: jax.Array) -> jax.Array:
    new = like(new, old)
    return jnp.where(share == 1, new, old + share * gap(new, old))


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
