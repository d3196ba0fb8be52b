"""Where eigentune's factors live when the params are sharded."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.shard_alike import shard_alike
from jax.sharding import NamedSharding, PartitionSpec

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree


def spread(factors: Tree, param: jax.Array) -> Tree:
    """Splits each square or tall factor over the devices that `param` is split over, if it can."""
    is_traced = isinstance(param, jax.core.Tracer)
    sharding = jax.typeof(param).sharding if is_traced else getattr(param, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return factors
    names = tuple(jax.tree.leaves(tuple(sharding.spec)))
    devices = math.prod(sharding.mesh.shape[name] for name in names)

    def place(leaf: jax.Array) -> jax.Array:
        # Whole matrices first, so that each device turns its own.
        axes = [i for i in (0, 1) if leaf.ndim == 3 and names and leaf.shape[i] % devices == 0]
        spec = PartitionSpec(*[None] * axes[0], names) if axes else PartitionSpec()
        move = jax.sharding.reshard if is_traced else jax.device_put
        return move(leaf, NamedSharding(sharding.mesh, spec))

    return jax.tree.map(place, factors) if names or not is_traced else factors


def sharded_like(model: Tree, function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`, with the results sharded like `model` and the rest left to XLA."""
    mesh = trees.mesh_of((model, arguments))
    if mesh is None:
        return function(*arguments)
    if not mesh.explicit_axes:
        return jax.tree.map(lambda new, old: shard_alike(new, old)[0], function(*arguments), model)
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, model)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
        return automatic(*arguments)
