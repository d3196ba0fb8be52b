"""What eigentune keeps between updates.

The matrices of one size share a stack, so an update's kernels grow with the sizes in a model and
not with its leaves, and a device can own whole matrices.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ctagd_optax.common import trees
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis import placement
from ctagd_optax.eigenbasis.factors import Factors
from ctagd_optax.eigenbasis.layout import Form, Group, Layout, unstack
from ctagd_optax.eigenbasis.means import Means
from ctagd_optax.eigenbasis.products import TINY
from ctagd_optax.eigenbasis.scales import Peak


class EigentuneState(NamedTuple):
    """State of `scale_by_eigentune`."""

    updates: jax.Array  # Not counting dropped gradients.
    drops: Drops
    peak: Peak
    forms: Tree  # Like the params, with a `Form` for each leaf.
    means: Any  # By group, with a leading axis over its matrices.
    factors: Any  # Likewise.

    @classmethod
    def start(cls, params: Tree, forms: Tree, mu_dtype: DTypeLike | None) -> "EigentuneState":
        layout = Layout.of(forms)
        boxes = layout.by_name(params, placement.is_box)
        stacks = {
            group.name: placement.spread(
                functools.partial(_new_stacks, group, sum(x.layers for x in leaves), mu_dtype),
                [boxes[leaf.name] for leaf in leaves],
            )
            for group, leaves in layout.groups.items()
        }
        return cls.joined(trees.new_count(), Drops.start(), forms, stacks)

    @classmethod
    def joined(
        cls, updates: jax.Array, drops: Drops, forms: Tree, stacks: Mapping[str, Any]
    ) -> "EigentuneState":
        """`stacks` has each group's means and factors."""
        by_group = ({name: pair[i] for name, pair in stacks.items()} for i in range(2))
        peak = Peak(jnp.zeros((), trees.wide_dtype(stacks)), trees.new_count())
        # `optax.tree.map_params` compares with the state of no params, where a leaf fits any tree.
        return cls(updates, drops, peak, forms, *(x or trees.new_count() for x in by_group))

    @property
    def buffer(self) -> Tree:
        lanes = jax.tree.leaves(self.updates)[0].shape
        return Form.each(lambda x: jax.ShapeDtypeStruct(lanes + x.shape, x.wide), self.forms)

    def curvature(self, params: Tree) -> Tree:
        return placement.sharded_like(params, _curvature, placement.unboxed(self), params)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"updates": self.updates, "clipped": self.peak.clipped, **self.drops.scalars()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _new_stacks(group: Group, layers: int, mu_dtype: DTypeLike | None) -> tuple[Means, Factors]:
    one = Means.start(group, mu_dtype), Factors.start(group)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (layers, *x.shape)), one)


@jax.jit
def _curvature(state: EigentuneState, params: Tree) -> Tree:
    layout = Layout.of(state.forms)
    found: dict[str, jax.Array] = {}
    for group, leaves in layout.groups.items():
        rows, columns = state.means[group.name].scales.divisors(group, TINY)
        diagonals = jax.vmap(Factors.curvature)(state.factors[group.name])
        found |= unstack(leaves, trees.saturate(diagonals * rows * columns))
    return layout.as_tree(found, params)
