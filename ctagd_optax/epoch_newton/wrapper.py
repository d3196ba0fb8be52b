"""What the epoch methods share as wrappers of a base optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, extra_arguments, trees
from ctagd_optax.common.trees import Tree

RunBase = Callable[[Tree, Tree], Tree]


class Moment(NamedTuple):
    is_last: jax.Array  # Whether this update ends the epoch.
    newton_rate: ArrayLike
    steps_per_epoch: ArrayLike


def epoch_method(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike,
    newton_rate: optax.ScalarOrSchedule,
    start: Callable[[Tree, optax.OptState], Any],
    step: Callable[[Any, Tree, Tree, Moment, RunBase], tuple[Tree, Any]],
) -> optax.GradientTransformationExtraArgs:
    """Keeps the clock and the base's state for a method's own `step`.

    `start(params, base_state)` makes a state with a `clock`, a `base`, a params-like `buffer` and
    an `end_of_epoch` of None. `step(state, grads, params, moment, run_base)` must call
    `run_base(grads, params)` once, which returns the base's updates.
    """
    checks.optimizer("base", base)
    checks.count("steps_per_epoch", steps_per_epoch, minimum=2)
    checks.rate("newton_rate", newton_rate)

    def init(params: Tree) -> Any:
        checks.real_leaves("params", params)
        return start(params, base.init(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.buffer)
        flag = extra_arguments.flag(state, "end_of_epoch", extra, default=False)
        moment = Moment(
            state.clock.is_last(steps_per_epoch, flag),
            trees.value_at(newton_rate, state.clock.updates),
            steps_per_epoch,
        )
        base_state = state.base

        def run_base(grads: Tree, params: Tree) -> Tree:
            nonlocal base_state
            steps, base_state = extra_arguments.update(base, grads, state.base, params, **extra)
            return steps

        updates, stepped = step(state._replace(base=None), updates, params, moment, run_base)
        return updates, stepped._replace(base=base_state)

    return optax.GradientTransformationExtraArgs(init, update)
