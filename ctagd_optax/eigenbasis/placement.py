"""Where eigentune's stacks live on a mesh of devices: each matrix with one owner, if they divide.

Only `init` places anything. An update's work follows the state, and its results go back to where
the params and the state came from.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree

NNX_NAMES = {"out_sharding", "optimizer_sharding", "sharding_names"}  # The last is Flax 0.11's.
SHORT = 2**20


class Split(NamedTuple):
    names: Any  # An entry of a `PartitionSpec`.
    divisor: int  # An axis can be split so if this divides it.


def is_box(node: Any) -> bool:
    """Whether it is Linen's `Partitioned` or a variable of NNX, without importing Flax."""
    return hasattr(type(node), "get_partition_spec") or hasattr(type(node), "get_metadata")


def unboxed(tree: Tree) -> Tree:
    return jax.tree.map(lambda node: jax.tree.leaves(node)[0], tree, is_leaf=is_box)


def boxed_like(tree: Tree, model: Tree) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(tree))


def spread(make: Callable[[], Tree], members: Sequence[Any]) -> Tree:
    """The stack `make()`, split over the devices as the most split of its `members` is.

    They are arrays, or Flax's boxes with the names of their axes, and then it is boxed too.
    """
    shapes, arrays = jax.eval_shape(make), unboxed(members)
    array = max(arrays, key=lambda array: len(jax.tree.leaves(tuple(_sharding(array).spec))))
    mesh, spec = _sharding(array).mesh, _sharding(array).spec
    splits = _splits(spec, jnp.shape(array), mesh)
    placed = jax.tree.map(lambda x: NamedSharding(mesh, PartitionSpec(*_spec(x, splits))), shapes)
    if isinstance(mesh, jax.sharding.Mesh):
        factors = jax.jit(make, out_shardings=placed)()
    else:
        factors = _resharded(make(), placed) if mesh.explicit_axes else make()

    box = max(members, key=lambda member: len(jax.tree.leaves(_names(member))))
    splits = _splits(_names(box), jnp.shape(unboxed(box)), jax.sharding.get_abstract_mesh())
    return jax.tree.map(lambda x: _boxed(x, _spec(x, splits), box), factors) if splits else factors


def sharded_like(model: Tree, function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`. On explicit axes XLA shards its work, and its results as `model`."""
    mesh = trees.mesh_of((model, arguments))
    if mesh is None or not mesh.explicit_axes:
        return function(*arguments)

    def at_home(leaf: Any) -> NamedSharding:
        """No operation takes arrays of two meshes, so those of another move to this one."""
        own = jax.typeof(leaf).sharding
        if own.mesh.empty or own.mesh == mesh:
            return NamedSharding(mesh, own.spec)
        splits = [Split(mesh.explicit_axes, mesh.size)] * any(own.spec)
        return NamedSharding(mesh, PartitionSpec(*_spec(leaf, splits)))

    def away(leaf: Any) -> NamedSharding:
        return at_home(leaf) if trees.mesh_of(leaf) is None else jax.typeof(leaf).sharding

    arguments = _resharded(arguments, jax.tree.map(at_home, arguments))
    specs = jax.tree.map(lambda leaf: at_home(leaf).spec, model)
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
            *arguments
        )
    return _resharded(results, jax.tree.map(away, model))


def beside(scalars: Tree, leaf: jax.Array) -> Tree:
    """On the explicit mesh of `leaf`, which may be another than theirs."""
    mesh = trees.mesh_of(leaf)
    if mesh is None or not mesh.explicit_axes:
        return scalars
    return _resharded(
        scalars, jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec()), scalars)
    )


def whole_if_short(vector: jax.Array) -> jax.Array:
    """On automatic axes, a replicated scale would otherwise be split as a bias in its stack is."""
    mesh = trees.mesh_of(vector)
    if mesh is None or vector.size > SHORT:
        return vector
    return jax.lax.with_sharding_constraint(vector, NamedSharding(mesh, PartitionSpec()))


def _resharded(tree: Tree, shardings: Tree) -> Tree:
    def move(leaf: jax.Array, sharding: Any) -> jax.Array:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            is_there = jax.typeof(leaf).sharding == sharding
            return leaf if is_there else jax.sharding.reshard(leaf, sharding)

    return jax.tree.map(move, tree, shardings)


def _sharding(array: jax.Array) -> Any:
    own = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return own if isinstance(own, NamedSharding) else jax.typeof(array).sharding


def _splits(spec: Any, shape: tuple[int, ...], mesh: Any) -> list[Split]:
    """Over all of a param's names, or else over one axis's. Logical names have no known size."""
    names = tuple(jax.tree.leaves(tuple(spec)))
    if not names or not set(names) <= set(mesh.axis_names):
        return [Split(*pair) for pair in zip(spec, shape, strict=False) if pair[0]]
    choices = [names, *names]
    return [Split(x, math.prod(mesh.shape[name] for name in jax.tree.leaves(x))) for x in choices]


def _spec(array: Any, splits: Sequence[Split]) -> tuple[Any, ...]:
    """Whole matrices first, so that each device works on its own."""
    for names, divisor in splits:
        for axis, length in enumerate(array.shape[:2]):
            if length % divisor == 0:
                return tuple(names if i == axis else None for i in range(array.ndim))
    return (None,) * array.ndim


def _names(box: Any) -> tuple[Any, ...]:
    if hasattr(type(box), "get_metadata"):
        return tuple(next((x for k, x in box.get_metadata().items() if k in NNX_NAMES and x), ()))
    return tuple(box.names) if is_box(box) else ()


def _boxed(array: jax.Array, names: tuple[Any, ...], box: Any) -> Any:
    if not hasattr(type(box), "get_metadata"):
        return box.replace(value=array, names=names)
    metadata = {k: names if k in NNX_NAMES else x for k, x in box.get_metadata().items()}
    return type(box).from_metadata(array, metadata)
