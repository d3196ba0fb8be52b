"""Any optimizer at a constant rate, with no horizon."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import MOMENTUM, WEIGHT_POWER, Average, Points, Rates
from ctagd_optax.common import checks, extra_arguments, states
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
    base: optax.GradientTransformation,
    *,
    pull: ArrayLike = MOMENTUM,
    weight_power: ArrayLike = WEIGHT_POWER,
) -> optax.GradientTransformationExtraArgs:
    """Averages the iterates of any optimizer, so that a constant rate does a schedule's work.

    **Evaluate and save `eval_params(opt_state, params)`**, the average. `params` is the point of
    the next gradient. The average forgets its past when it lags, as after a change in the data,
    and when the base's steps die away.

    Args:
        base: The optimizer. It gets any extra arguments. `adaptive_vr` and `anytime_vr` average
            for themselves, and are returned as they are.
        pull: The outer momentum β, from 0 to below 1: `params` moves on by this share of the
            average's move. It comes in over the first 500 updates, and is held back if it would
            make a base with much momentum oscillate.
        weight_power: As in the schedule-free method. The average reaches back over a share
            (1 − `pull`) / (1 + `weight_power`) of the run.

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
        rates, points, seen = _before_base(state.average, params, pull, weight_power)
        steps, inner = extra_arguments.update(base, updates, state.base, seen, **extra)
        updates, state = _after_base(
            state._replace(base=None), updates, params, points, rates, steps
        )
        return updates, state._replace(base=inner)

    return optax.GradientTransformationExtraArgs(init, update)


def check_weight_power(weight_power: ArrayLike) -> None:
    checks.number("weight_power", weight_power, "a number from 0 to 3", lambda x: 0 <= x <= 3)


def _steers(state: Any) -> bool:
    """Whether a method in `state` hops between points of its own, whose mean would mean nothing."""
    return bool(
        states.find(state, lambda node: states.has("samples")(node) and states.has("answer")(node))
    )


@jax.jit
def _before_base(
    average: Average, params: Tree, momentum: ArrayLike, power: ArrayLike
) -> tuple[Rates, Points, Tree]:
    rates, points = average.rates(momentum, power), average.locate(params)
    return rates, points, points.for_base(rates, params)


@jax.jit
def _after_base(
    state: AveragedState, grads: Tree, params: Tree, points: Points, rates: Rates, steps: Tree
) -> tuple[Tree, AveragedState]:
    average, reading = state.average.advance(points, rates, grads, steps)
    average, drops = (
        average.with_drift(points.query, rates, reading),
        state.drops.after(reading.is_finite),
    )
    return average.updates(grads, params), AveragedState(drops, average, state.base)
