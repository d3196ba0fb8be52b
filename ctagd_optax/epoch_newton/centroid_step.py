"""Centroid Newton's state and its update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton import leap
from ctagd_optax.epoch_newton.clock import EpochClock
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.verdict import GradientSizes, Verdict, judge


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    steps_per_epoch: ArrayLike
    trust_radius: ArrayLike
    weight_power: ArrayLike
    momentum: ArrayLike
    momentum_half_life: ArrayLike


class CentroidNewtonState(NamedTuple):
    """State of `centroid_newton`."""

    clock: EpochClock
    regression: Regression
    newton_norm: jax.Array  # Of the last epoch's move, from its last iterate.
    newton_rate: jax.Array  # The settings are kept for `eval_params` and `curvature`.
    trust_radius: jax.Array
    base: optax.OptState
    # These have defaults so that a pickle of format 1 loads, for `upgrade_state` to complete.
    sizes: Any = None  # `GradientSizes`.
    anchor: Tree = None  # Where this epoch began: about the last answer. Or the leap that is due.
    leap_is_due: Any = None

    @classmethod
    def start(cls, params: Tree, base: optax.OptState, settings: Settings) -> "CentroidNewtonState":
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return cls(
            clock=EpochClock.start(),
            regression=Regression.start(params),
            newton_norm=scalar(0),
            newton_rate=scalar(0),
            trust_radius=scalar(settings.trust_radius),
            base=base,
            sizes=GradientSizes.start(params),
            anchor=trees.new_buffer(params),
            leap_is_due=jnp.array(False),
        )

    @property
    def buffer(self) -> Tree:
        return self.regression.centroid

    def check_format(self) -> None:
        if self.sizes is None:
            raise ValueError(
                "This `centroid_newton` state was pickled by version 0.1.0. Load it through "
                "`upgrade_state(lambda _: pickle.loads(data), tx.init(params))`."
            )

    def answer(self) -> tuple[jax.Array, Tree]:
        self.check_format()
        verdict = judge(self.regression, self.sizes)
        rate = verdict.confidence * self.newton_rate
        return verdict.moves, self.regression.newton_point(rate, self.trust_radius)

    def curvature(self) -> Tree:
        return self.regression.curvature(self.trust_radius)

    def diagnostics(self) -> dict[str, jax.Array]:
        one = jnp.ones_like(self.newton_norm)  # So that one logger serves every epoch method.
        scalars = {"gamma": one, "rate_multiplier": one, "newton_norm": self.newton_norm}
        return scalars | self.clock.diagnostics()


@jax.jit
def step(
    state: CentroidNewtonState,
    grads: Tree,
    params: Tree,
    base_updates: Tree,
    newton_rate: ArrayLike,
    is_last: jax.Array,
    *,
    settings: Settings,
) -> tuple[Tree, CentroidNewtonState]:
    """One update, given the base optimizer's."""
    state.check_format()
    length, radius, power, momentum, half_life = (like(x, state.newton_norm) for x in settings)
    newton_rate, epoch, t = (
        like(x, length) for x in (newton_rate, state.clock.epoch, state.clock.step_in_epoch)
    )
    # The first epoch's move, from the initial weights, says little about what comes next.
    momentum = jnp.where(epoch > 0, momentum / (1 + (epoch - 1) / half_life), 0)
    order, leaps = InOrder(), state.leap_is_due & (t > 0)
    grad_norm = norms.norm_beside_base(grads)

    # The gradients before a leap were taken off the base's path.
    counts = grad_norm.is_finite & ~state.leap_is_due
    weight = (t + 1) ** power
    sizes = state.sizes.add(counts, grad_norm.value, state.regression.share(weight))
    fit = state.regression.add(order, counts, grads, params, weight)
    centroid = order.when(
        leaps,
        lambda answer: leap.within_reach(state.anchor, trees.minus(params, answer), length),
        fit.centroid,
    )
    anchor = order.when(jnp.where(state.leap_is_due, leaps, t == 0), lambda _: params, state.anchor)
    fit = fit._replace(centroid=centroid)

    no = jnp.array(False)
    verdict = order.when(is_last, lambda _: judge(fit, sizes), Verdict(no, no, jnp.zeros_like(t)))
    moves, rate = verdict.moves, verdict.confidence * newton_rate

    target = order.when(
        moves, lambda old: fit._replace(centroid=old).newton_point(rate, radius), centroid
    )
    anchor = leap.plan(order, verdict.is_noisy, anchor, target, params, fit.gradient, momentum)
    newton_norm = order.when(
        moves,
        lambda _: norms.logged_distance(target, params),
        jnp.where(is_last, 0, state.newton_norm),
    )

    def combine(target: jax.Array, param: jax.Array, update: jax.Array) -> jax.Array:
        first_order = like(update, target) + jnp.where(leaps, target, 0)
        return jnp.where(moves & order.finished, target - like(param, target), first_order)

    steps = jax.tree.map(combine, target, params, base_updates)
    return trees.as_updates(steps, grads, params), state._replace(
        clock=state.clock.tick(is_last, grad_norm.is_finite),
        regression=fit._replace(
            centroid=target, total_weight=jnp.where(is_last, 0, fit.total_weight)
        ),
        sizes=sizes._replace(samples=jnp.where(is_last, 0, sizes.samples)),
        anchor=anchor,
        leap_is_due=verdict.is_noisy | (state.leap_is_due & ~leaps),
        newton_norm=newton_norm,
        newton_rate=newton_rate,
        trust_radius=radius,
    )
