"""Any optimizer at a constant rate, with no horizon."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import Average, Points
from ctagd_optax.averaging.damping import Reading
from ctagd_optax.common import checks, extra_arguments, norms, states
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree


class AveragedState(NamedTuple):
    """State of `averaged`."""

    drops: Drops
    average: Average
    base: optax.OptState

    @property
    def buffer(self) -> Tree:
        return self.average.asked

    def answer(self, params: Tree) -> Tree:
        return self.average.answer(params)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"window": self.average.window.age, **self.drops.scalars()}


def averaged(
    base: optax.GradientTransformation, *, pull: ArrayLike = 0.7, weight_power: ArrayLike = 2.0
) -> optax.GradientTransformationExtraArgs:
    """Averages the iterates of any optimizer, so that a constant rate does a schedule's work.

    **Evaluate and save `eval_params(opt_state, params)`**, the average. `params` is the point of
    the next gradient, between the average and the base's own iterate. The average forgets its
    past when it lags, as after a change in the data, and when the base's steps die away.

    Args:
        base: The optimizer. It sees its own iterate as `params`, and any extra arguments.
            `adaptive_vr` and `anytime_vr` average for themselves, and are returned as they are.
        pull: How far `params` is from the base's iterate towards the average, from 0 to below 1.
            It comes in over the first 500 updates, and is held back if it would make a base with
            much momentum swing.
        weight_power: Iterate t has a weight of about t**`weight_power`.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return x - 1 + jax.random.normal(key, x.shape)
        >>> result = co.minimize(grad_fn, jnp.zeros(2), co.averaged(optax.sgd(0.5)), steps=9000)
        >>> print(result.params.round(1))
        [1. 1.]

    References:
        Defazio et al., "The Road Less Scheduled", https://arxiv.org/abs/2405.15682.
    """
    checks.optimizer("base", base)
    checks.decay("pull", pull)
    check_weight_power(weight_power)

    def init(params: Tree) -> Any:
        checks.real_leaves("params", params)
        inner = base.init(params)
        return (
            inner if _steers(inner) else AveragedState(Drops.start(), Average.start(params), inner)
        )

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if _steers(state):
            return extra_arguments.update(base, updates, state, params, **extra)
        checks.update_arguments(updates, params, state.buffer)
        safe_pull, points = _locate(state.average, params, pull)
        iterate = optax.tree.cast_like(points.iterate, params)
        steps, inner = extra_arguments.update(base, updates, state.base, iterate, **extra)
        updates, state = _step(
            state._replace(base=None), updates, params, points, steps, safe_pull, weight_power
        )
        return updates, state._replace(base=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def check_weight_power(weight_power: ArrayLike) -> None:
    checks.number("weight_power", weight_power, "a number from 0 to 3", lambda x: 0 <= x <= 3)


def _steers(state: Any) -> bool:
    """Whether a method in `state` hops between points of its own, whose mean would mean nothing."""
    return bool(states.find(state, states.has("query")))


@jax.jit
def _locate(average: Average, params: Tree, pull: ArrayLike) -> tuple[jax.Array, Points]:
    safe_pull = average.safe_pull(pull)
    return safe_pull, average.locate(params, safe_pull)


@jax.jit
def _step(
    state: AveragedState,
    grads: Tree,
    params: Tree,
    points: Points,
    steps: Tree,
    pull: jax.Array,
    power: ArrayLike,
) -> tuple[Tree, AveragedState]:
    reading = norms.sum_of(Reading.of, grads, points.answer, points.query, steps)
    average = state.average.advance(points, steps, reading, pull, power)
    drops = state.drops.after(reading.is_finite)
    return average.updates(grads, params), AveragedState(drops, average, state.base)
