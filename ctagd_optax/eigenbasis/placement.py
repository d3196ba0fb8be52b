"""Where eigentune's factors live on a mesh of devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree


def spread(factors: Tree, param: jax.Array) -> Tree:
    """Splits each factor that divides evenly over the explicit axes that `param` is split over.

    On automatic axes an update cannot see how `param` is split, so there it takes them all.
    """
    if trees.mesh_of(param) is None:
        return factors
    is_traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding
    mesh: Any = sharding.mesh if is_traced else getattr(param.sharding, "mesh", sharding.mesh)
    is_explicit = bool(mesh.explicit_axes)
    names = tuple(jax.tree.leaves(tuple(sharding.spec)) if is_explicit else mesh.auto_axes)
    devices = math.prod(mesh.shape[name] for name in names)
    constrain: Any = jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint

    def place(leaf: jax.Array) -> jax.Array:
        # Whole matrices first, so that each device turns its own.
        axes = [i for i, size in enumerate(leaf.shape[:2]) if names and size % devices == 0]
        spec = PartitionSpec(*[None] * axes[0], names) if axes else PartitionSpec()
        return (constrain if is_traced else jax.device_put)(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(place, factors)


def sharded_like(model: Tree, function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`. On explicit axes XLA shards its work, and its results as `model`."""
    mesh = trees.mesh_of((model, arguments))
    if mesh is None or not mesh.explicit_axes:
        return function(*arguments)
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, model)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
        return automatic(*arguments)
