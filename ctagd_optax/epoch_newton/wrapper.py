"""What the epoch methods share as wrappers of a base optimizer."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, trees
from ctagd_optax.common.trees import Tree


def epoch_method(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike,
    newton_rate: optax.ScalarOrSchedule,
    start: Callable[[Tree, optax.OptState], Any],
    step: Callable[..., tuple[Tree, Any]],
) -> optax.GradientTransformationExtraArgs:
    """Runs `base` on every gradient, and lets `step` change its update.

    `start(params, base_state)` makes a state with a `clock`, a `base` and a params-like `buffer`.
    `step(state, grads, params, base_updates, newton_rate, is_last)` is the method's own work.
    """
    checks.optimizer("base", base)
    checks.count("steps_per_epoch", steps_per_epoch, minimum=2)
    checks.rate("newton_rate", newton_rate)
    base = optax.with_extra_args_support(base)

    def init(params: Tree) -> Any:
        checks.real_leaves("params", params)
        return start(params, base.init(params))

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        end_of_epoch: ArrayLike = False,
        **extra: Any,
    ) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.buffer)
        base_updates, base_state = base.update(updates, state.base, params, **extra)
        updates, state = step(
            state._replace(base=None),
            updates,
            params,
            base_updates,
            trees.value_at(newton_rate, state.clock.updates),
            state.clock.is_last(steps_per_epoch, end_of_epoch),
        )
        return updates, state._replace(base=base_state)

    return optax.GradientTransformationExtraArgs(init, update)
