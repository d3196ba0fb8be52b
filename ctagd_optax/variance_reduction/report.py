"""Z, the standing answer of Algorithm 2."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree


class Report(NamedTuple):
    point: Tree
    winner: jax.Array  # −1 until the first report.
    winner_at: jax.Array  # The update at which the winner was last part of its path.
    norms: jax.Array

    @classmethod
    def start(cls, params: Tree, candidates: int) -> "Report":
        norms = jnp.zeros(candidates, trees.wide_dtype(params))
        return cls(trees.new_buffer(params), trees.new_count(-1), trees.new_count(), norms)

    def renew(
        self,
        order: InOrder,
        flag: jax.Array,
        point: Callable[[], Tree],
        winner: jax.Array,
        winner_at: jax.Array,
        norms: jax.Array,
    ) -> "Report":
        return Report(
            point=order.when(flag, lambda _: point(), self.point),
            winner=jnp.where(flag, winner, self.winner),
            winner_at=jnp.where(flag, winner_at, self.winner_at),
            norms=jnp.where(flag, norms, self.norms),
        )
