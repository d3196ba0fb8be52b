"""Where centroid Newton goes on from, after an epoch that ended at the Newton point.

That point is the best answer but a poor start: it has given up the latest progress. So the next
epoch takes one step, which shows the base's rate, and then leaps back to the last iterate, pushed
along the way that the answers are moving.
"""

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree


def plan(
    order: InOrder,
    flag: jax.Array,
    previous: Tree,
    answer: Tree,
    last: Tree,
    gradient: Tree,
    momentum: jax.Array,
) -> Tree:
    """Replaces the `previous` answer by the way from `answer` to `last` + momentum·velocity."""

    def unless_uphill(momentum: jax.Array) -> jax.Array:
        slope = norms.total(jax.tree.map(jnp.multiply, gradient, trees.minus(answer, previous)))
        return jnp.where(slope < 0, momentum, 0)

    push = order.when(flag, unless_uphill, momentum)

    def leap(previous: Tree) -> Tree:
        velocity = trees.minus(answer, previous)
        return jax.tree.map(jnp.add, trees.minus(last, answer), trees.scale(push, velocity))

    return order.when(flag, leap, previous)


def within_reach(leap: Tree, first_step: Tree, steps: jax.Array) -> Tree:
    """Holds each leaf to the length of so many `steps`, so that one whose rate is now 0 stays."""
    lengths, reach = norms.leaf_norms(leap), steps * norms.leaf_norms(first_step)
    return trees.scale_leaves(norms.shares_within(lengths, reach), leap)
