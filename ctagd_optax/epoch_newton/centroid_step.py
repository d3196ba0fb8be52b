"""Centroid Newton's state and its update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import Average, Points
from ctagd_optax.averaging.damping import Reading
from ctagd_optax.averaging.window import ANNEALED
from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.fit_quality import GradientSizes, confidence
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.wrapper import Moment, RunBase


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    trust_radius: ArrayLike
    weight_power: ArrayLike
    pull: ArrayLike


class CentroidState(NamedTuple):
    """State of `centroid_newton`."""

    clock: Clock
    drops: Drops
    average: Average
    regression: Regression
    sizes: GradientSizes
    mean_step: jax.Array  # Of the window's `recent_step`, with the regression's weights.
    newton_norm: jax.Array
    trust_radius: jax.Array  # Kept for `curvature`.
    base: optax.OptState
    end_of_epoch: Any = None

    @classmethod
    def start(cls, params: Tree, base: optax.OptState, settings: Settings) -> "CentroidState":
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return cls(
            clock=Clock.start(),
            drops=Drops.start(),
            average=Average.start(params),
            regression=Regression.start(params),
            sizes=GradientSizes.start(params),
            mean_step=scalar(0),
            newton_norm=scalar(0),
            trust_radius=scalar(settings.trust_radius),
            base=base,
        )

    @property
    def buffer(self) -> Tree:
        return self.regression.centroid

    def answer(self, params: Tree) -> Tree:
        return self.average.answer(params)

    def curvature(self, params: Tree) -> Tree:
        return self.regression.curvature(self.trust_radius)

    def diagnostics(self) -> dict[str, jax.Array]:
        one = jnp.ones_like(self.newton_norm)  # So that one logger serves every epoch method.
        return {
            "gamma": one,
            "rate_multiplier": one,
            "newton_norm": self.newton_norm,
            "window": self.average.window.age,
            **self.clock.scalars(),
            **self.drops.scalars(),
        }


def step(
    state: CentroidState,
    grads: Tree,
    params: Tree,
    moment: Moment,
    run_base: RunBase,
    settings: Settings,
) -> tuple[Tree, CentroidState]:
    """The Newton step comes before the base's, so that a projection in the base applies to both."""
    state, pull, points, newton, seen = _before_base(state, grads, params, moment, settings)
    steps = run_base(*seen)
    return _after_base(
        state, grads, params, pull, points, newton, steps, moment.is_last, settings.weight_power
    )


@jax.jit
def _before_base(
    state: CentroidState, grads: Tree, params: Tree, moment: Moment, settings: Settings
) -> tuple[CentroidState, jax.Array, Points, Tree, tuple[Tree, Tree]]:
    state = state._replace(trust_radius=like(settings.trust_radius, state.trust_radius))
    newton_rate = like(moment.newton_rate, state.trust_radius)
    rate, restarts, newton_norm = in_place(
        moment.is_last,
        lambda _: end_epoch(state, params, newton_rate),
        (jnp.zeros_like(newton_rate), jnp.array(False), state.newton_norm),
    )
    newton = _newton_step(state, params, rate, restarts)
    # After a restart, the past and this gradient describe a place that the step has left.
    average = state.average.shortened(jnp.where(restarts, 0, 1))
    pull = average.safe_pull(settings.pull)
    points = average.locate(params, pull)
    iterate = optax.tree.cast_like(jax.tree.map(jnp.add, points.iterate, newton), params)
    seen = trees.zero_unless(~restarts, grads), iterate
    return state._replace(average=average, newton_norm=newton_norm), pull, points, newton, seen


def end_epoch(
    state: CentroidState, params: Tree, newton_rate: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rate on ḡ/Ĥ, whether that step starts from θ̄, and the norm of the whole move."""
    share, restarts = confidence(state.regression, state.sizes)
    restarts &= newton_rate > 0
    # Steps that have died away have come nearer than a noisy fit of the whole epoch can.
    is_annealed = state.average.window.recent_step < ANNEALED * state.mean_step
    # ḡ lags the path as the average does, so a step from here takes damping from the base too.
    onward = jnp.where(is_annealed, 0, state.average.damping.allowed)
    rate = share * newton_rate * jnp.where(restarts, 1, onward)
    return rate, restarts, norms.norm(_newton_step(state, params, rate, restarts)).value


def _newton_step(state: CentroidState, params: Tree, rate: jax.Array, restarts: jax.Array) -> Tree:
    def to_centroid(offset: jax.Array, variance: jax.Array) -> jax.Array:
        return jnp.where(restarts & (variance > 0), offset, 0)

    fit = state.regression
    offset = jax.tree.map(to_centroid, trees.minus(fit.centroid, params), fit.variance)
    return jax.tree.map(jnp.add, offset, fit.newton_step(rate, state.trust_radius))


@jax.jit
def _after_base(
    state: CentroidState,
    grads: Tree,
    params: Tree,
    pull: jax.Array,
    points: Points,
    newton: Tree,
    base_steps: Tree,
    is_last: jax.Array,
    power: ArrayLike,
) -> tuple[Tree, CentroidState]:
    steps = jax.tree.map(lambda a, b: a + like(b, a), newton, base_steps)

    def terms(g: jax.Array, x: jax.Array, y: jax.Array, step: jax.Array) -> Any:
        return Reading.of(g, x, y, step), norms.Squares.of(_unfrozen(g, step))

    reading, squares = norms.sum_of(terms, grads, points.answer, points.query, steps)
    average = state.average.advance(points, steps, reading, pull, power)

    size = squares.norm
    counts = size.is_finite & (size.scaled > 0)
    t = like(state.clock.step_in_epoch + 1, size.scaled)
    weight = jnp.where(counts, t ** like(power, t), 0)
    usable = trees.zero_unless(counts, jax.tree.map(_unfrozen, grads, steps))
    share = state.regression.share(weight)
    sizes = state.sizes.observe(size.value, share)
    fit = state.regression.observe(usable, points.query, weight)
    return average.updates(grads, params), state._replace(
        clock=state.clock.tick(is_last),
        drops=state.drops.after(reading.is_finite),
        average=average,
        mean_step=trees.blend(state.mean_step, average.window.recent_step, share),
        regression=fit._replace(total_weight=jnp.where(is_last, 0, fit.total_weight)),
        sizes=sizes._replace(samples=jnp.where(is_last, 0, sizes.samples)),
    )


def _unfrozen(grad: jax.Array, step: jax.Array) -> jax.Array:
    return jnp.where(step != 0, like(grad, step), 0)
