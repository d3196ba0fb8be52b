"""CT-AGD's sums over an epoch: the mean secant curvature and the mean gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like


class SecantSums(NamedTuple):
    """The sums as running means, which cannot overflow in a long epoch.

    They are cleared by the next epoch's first update, so `curvature` can still read them.
    """

    curvature: Tree  # Σ t·m·h / (Σ t·m + ε), not yet clipped.
    weight: Tree  # Σ t·m.
    gradient: Tree  # g̃; the epoch's last update turns it into the Newton step.
    previous_params: Tree
    previous_gradient: Tree
    total_weight: jax.Array  # Σ t over the epoch's finite gradients.
    is_open: jax.Array  # Whether this epoch has had a finite gradient.

    @classmethod
    def start(cls, params: Tree) -> "SecantSums":
        return cls(
            curvature=trees.new_buffer(params),
            weight=trees.new_buffer(params),
            gradient=trees.new_buffer(params),
            previous_params=trees.new_buffer(params),
            previous_gradient=trees.new_buffer(params),
            total_weight=jnp.zeros((), trees.wide_dtype(params)),
            is_open=jnp.array(False),
        )

    def displacement(self, params: Tree) -> Tree:
        """Δ, as it really happened."""
        return trees.minus(params, self.previous_params)


def accumulate(
    order: InOrder,
    sums: SecantSums,
    grads: Tree,
    params: Tree,
    *,
    t: jax.Array,
    eps: jax.Array,
    average: bool,
    is_finite: jax.Array,
    ends_secant: jax.Array,
    starts_secant: jax.Array,
) -> SecantSums:
    """Adds the gradient of step `t` to the sums, unless it is not finite."""
    is_open = sums.is_open
    total_weight = jnp.where(is_open, sums.total_weight, 0) + t
    share = jnp.where(is_open & average, t / jnp.maximum(total_weight, 1), 1)

    def is_valid(delta: jax.Array) -> jax.Array:
        return abs(delta) > like(eps, delta)

    def add_weight(weight: jax.Array, delta: jax.Array) -> jax.Array:
        return weight + jnp.where(is_valid(delta), like(t, weight), 0)

    def add_secant(
        mean: jax.Array, weight: jax.Array, delta: jax.Array, fall: jax.Array
    ) -> jax.Array:
        secant = trees.saturate(-fall / delta)
        blended = trees.blend(mean, secant, like(t, mean) / (weight + like(eps, mean)))
        return jnp.where(is_valid(delta), blended, mean)

    curvature, weight = order.when(~is_open, optax.tree.zeros_like, (sums.curvature, sums.weight))
    gradient = order.when(is_finite, lambda old: trees.blend(old, grads, share), sums.gradient)
    weight = order.when(
        ends_secant, lambda old: jax.tree.map(add_weight, old, sums.displacement(params)), weight
    )
    curvature = order.when(
        ends_secant,
        lambda old: jax.tree.map(
            add_secant,
            old,
            weight,
            sums.displacement(params),
            trees.minus(sums.previous_gradient, grads),
        ),
        curvature,
    )
    previous = order.when(
        starts_secant,
        lambda _: (params, grads),
        (sums.previous_params, sums.previous_gradient),
    )
    return SecantSums(
        curvature,
        weight,
        gradient,
        *previous,
        total_weight=jnp.where(is_finite, total_weight, sums.total_weight),
        is_open=is_open | is_finite,
    )
