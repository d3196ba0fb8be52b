"""Eigentune as Optax transformations."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis.layout import Layout, StackedAxes, check_stacked_axes
from ctagd_optax.eigenbasis.step import EigentuneState, Settings, step

B1, B2, B3 = 0.6, 0.95, 0.96
SLOW_WEIGHT = 1.0
CURVATURE_POWER = 0.5
TURN_EVERY = 10


def scale_by_eigentune(
    *,
    b1: ArrayLike = B1,
    b2: ArrayLike = B2,
    b3: ArrayLike = B3,
    slow_weight: ArrayLike = SLOW_WEIGHT,
    curvature_power: ArrayLike = CURVATURE_POWER,
    turn_every: ArrayLike = TURN_EVERY,
    stacked_axes: StackedAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """Eigentune's direction, for a chain that goes on to `optax.scale_by_learning_rate`.

    It whitens a momentum in the eigenbases of each layer's gradient covariance, and tunes it by
    the curvature that it measures along them. Each layer's direction has an RMS of at most 1. A
    non-finite gradient is counted and gives zeros.

    Args:
        b1: The decay of the short momentum.
        b2: The decay of the gradient's second moments.
        b3: The decay of the long momentum, and of the mean weights that curvature is measured from.
        slow_weight: The weight of the long momentum beside the short one.
        curvature_power: Steps go as the measured curvature to minus this power; 0 turns it off.
        turn_every: The updates between two turns of the bases, which also measure the curvature.
            The gap starts at 1, and grows to this by 1 in every 40 updates.
        stacked_axes: How many leading axes of a leaf count layers, as under `scan`: a number, a
            prefix of the params' tree, or a function from the params to one. `None` is a guess
            from the shape.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.scale_by_eigentune(), jnp.zeros(2)
        >>> print(tx.update(jnp.array([300.0, -0.4]), tx.init(params), params)[0].round(2))
        [ 1. -1.]
    """
    for name, value in (("b1", b1), ("b2", b2), ("b3", b3)):
        checks.decay(name, value)
    checks.non_negative("slow_weight", slow_weight)
    checks.fraction("curvature_power", curvature_power)
    checks.count("turn_every", turn_every, minimum=1)
    check_stacked_axes(stacked_axes)
    settings = Settings(b1, b2, b3, slow_weight, curvature_power, turn_every)

    def init(params: Tree) -> EigentuneState:
        checks.real_leaves("params", params)
        return EigentuneState.start(params, Layout.of(params, stacked_axes))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.buffer)
        layout = Layout.of(params, stacked_axes)
        if layout.groups and {group.name for group, _ in layout.groups} != set(state.factors):
            raise ValueError(
                f"The optimizer state has the factors {sorted(state.factors)}, which do not fit "
                "`params`: keep the `stacked_axes` and the dtypes that `init` was given."
            )
        return step(state, updates, params, settings, layout)

    return optax.GradientTransformationExtraArgs(init, update)


def eigentune(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Tree | Callable[[Tree], Tree] = None,
    b1: ArrayLike = B1,
    b2: ArrayLike = B2,
    b3: ArrayLike = B3,
    slow_weight: ArrayLike = SLOW_WEIGHT,
    curvature_power: ArrayLike = CURVATURE_POWER,
    turn_every: ArrayLike = TURN_EVERY,
    stacked_axes: StackedAxes = None,
) -> optax.GradientTransformationExtraArgs:
    """Curvature tuning in each layer's eigenbasis, in place of `optax.adamw`.

    `params` is the answer. A non-finite gradient is counted and changes nothing. The arguments not
    listed here are those of `scale_by_eigentune`, and need no tuning.

    Args:
        learning_rate: A number or a schedule. Start from the rate that suits AdamW.
        weight_decay: Decoupled and multiplied by the rate, as in `optax.adamw`.
        mask: The leaves to decay, as in `optax.adamw`.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> tx = co.eigentune(optax.linear_schedule(0.1, 0, 200))
        >>> result = co.minimize(lambda w, key: w - jnp.eye(2), jnp.ones((2, 2)), tx, steps=200)
        >>> print(abs(result.params).round(2))
        [[1. 0.]
         [0. 1.]]
    """
    checks.rate("learning_rate", learning_rate)
    checks.rate("weight_decay", weight_decay)
    chain = optax.chain(
        scale_by_eigentune(
            b1=b1,
            b2=b2,
            b3=b3,
            slow_weight=slow_weight,
            curvature_power=curvature_power,
            turn_every=turn_every,
            stacked_axes=stacked_axes,
        ),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        steps, (scaled, *schedules) = chain.update(updates, state, params)
        is_dropped = scaled.drops.in_a_row > 0
        steps = trees.zero_unless(~is_dropped, steps)
        schedules = optax.tree.where(is_dropped, list(state[1:]), schedules)
        return scaled.drops.or_nan(trees.as_updates(steps, updates, params)), (scaled, *schedules)

    return optax.GradientTransformationExtraArgs(chain.init, update)
