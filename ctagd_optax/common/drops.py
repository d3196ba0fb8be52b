"""Counting the non-finite gradients that a method drops, and failing when they never end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree

PATIENCE = 100


class Drops(NamedTuple):
    total: jax.Array
    in_a_row: jax.Array

    @classmethod
    def start(cls) -> "Drops":
        return cls(trees.new_count(), trees.new_count())

    def after(self, is_finite: jax.Array) -> "Drops":
        return Drops(
            trees.count_if(~is_finite, self.total),
            jnp.where(is_finite, 0, trees.count_if(True, self.in_a_row)),
        )

    def or_nan(self, tree: Tree) -> Tree:
        """`tree`, or NaN once patience is spent: a stalled run must not pass for a healthy one."""
        is_stalled = self.in_a_row > PATIENCE
        return jax.tree.map(lambda leaf: jnp.where(is_stalled, jnp.nan, leaf), tree)

    def scalars(self) -> dict[str, jax.Array]:
        return {"dropped": self.total, "dropped_in_a_row": self.in_a_row}
