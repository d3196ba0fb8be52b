"""Working through a stack of matrices a few at a time, so that scratch memory stays small."""

import math
from collections.abc import Callable
from typing import Any

import jax

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis.layout import Group, Layout

SMALLEST = 2**18  # Fewer entries are not worth a trip.


def overwritten(
    formula: Callable[..., Tree], group: Group, layout: Layout, *stacks: Any, share: float = 1 / 12
) -> Tree:
    """`vmap(formula)(*stacks)` in the first stack's place, on a `share` of the params at a time."""
    layers = len(jax.tree.leaves(stacks)[0])
    lanes = _lanes(layers, group, layout, trees.mesh_of(stacks), share)
    if lanes == layers:
        return jax.vmap(formula)(*stacks)

    # The trips are the inner axis, so that each chunk has matrices of every device.
    first, *others = jax.tree.map(lambda x: x.reshape(lanes, -1, *x.shape[1:]), stacks)

    def trip(i: jax.Array, first: Tree) -> Tree:
        chunks = jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, i, 1, False), (first, *others)
        )
        new = jax.vmap(formula)(*chunks)
        return jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, i, 1), first, new
        )

    done = jax.lax.fori_loop(0, layers // lanes, trip, first)
    return jax.tree.map(lambda x: x.reshape(layers, *x.shape[2:]), done)


def _lanes(layers: int, group: Group, layout: Layout, mesh: Any, share: float) -> int:
    entries = sum(math.prod(leaf.shape) for leaf in layout.leaves)
    most = max(int(share * entries), SMALLEST) // (group.rows * group.columns)
    owners = max(
        n for n in (1, *((mesh.size, *mesh.axis_sizes) if mesh else ())) if layers % n == 0
    )
    return max(n for n in range(owners, max(most, owners) + 1, owners) if layers % n == 0)
