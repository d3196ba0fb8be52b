"""The default CT-AGD's state and update. Without its factor on the rate, it is centroid Newton."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import MOMENTUM, Average, Points, Rates
from ctagd_optax.averaging.window import ANNEALED
from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import in_any_lane, in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton import factor
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.factor import Bounds, Factor
from ctagd_optax.epoch_newton.fit_quality import GradientSizes, confidence
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.wrapper import Moment, RunBase

TRUST_RADIUS, WEIGHT_POWER = 3.0, 2.0
LONGEST_STRIDE, FEWEST_SAMPLES = 4, 16
MOST_UNDER_NOISE = 0.8  # Of the Newton step. A better fit is to an oscillation, not to noise.


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    trust_radius: ArrayLike = TRUST_RADIUS
    weight_power: ArrayLike = WEIGHT_POWER
    momentum: ArrayLike = MOMENTUM
    bounds: Bounds | None = None


class RegressionState(NamedTuple):
    """State of `centroid_newton`, and of the default `curvature_tuned`."""

    clock: Clock
    drops: Drops
    average: Average
    regression: Regression
    sizes: GradientSizes
    mean_step: jax.Array  # Of the window's `recent_step`, with the regression's weights.
    newton_norm: jax.Array
    trust_radius: jax.Array  # Kept for `curvature`.
    factor: Factor | None
    base: optax.OptState
    end_of_epoch: Any = None

    @classmethod
    def start(cls, params: Tree, base: optax.OptState, settings: Settings) -> "RegressionState":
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
            factor=None if settings.bounds is None else Factor.start(params),
            base=base,
        )

    @property
    def buffer(self) -> Tree:
        return self.regression.centroid

    def answer(self, params: Tree) -> Tree:
        return self.average.answer(params)

    def curvature(self, params: Tree = None) -> Tree:
        slopes = self.regression.slopes()
        return slopes if self.factor else self.regression.trusted(slopes, self.trust_radius)

    def diagnostics(self) -> dict[str, jax.Array]:
        one = jnp.ones_like(self.newton_norm)  # So that one logger serves every epoch method.
        return {
            "gamma": one,
            "rate_multiplier": one,
            **(factor.scalars(self.factor.gamma, self.factor.multiplier) if self.factor else {}),
            "newton_norm": self.newton_norm,
            "window": self.average.window.age,
            **self.clock.scalars(),
            **self.drops.scalars(),
        }


class _Plan(NamedTuple):
    points: Points
    rates: Rates
    jump: Tree  # The Newton step.


def step(
    state: RegressionState,
    grads: Tree,
    params: Tree,
    moment: Moment,
    run_base: RunBase,
    settings: Settings,
) -> tuple[Tree, RegressionState]:
    """The Newton step comes before the base's, so that a projection in the base applies to both."""
    state, plan, seen = _before_base(state, grads, params, moment, settings)
    return _after_base(state, grads, params, moment, settings, plan, run_base(*seen))


@jax.jit
def _before_base(
    state: RegressionState,
    grads: Tree,
    params: Tree,
    moment: Moment,
    settings: Settings,
) -> tuple[RegressionState, _Plan, tuple[Tree, Tree]]:
    state = state._replace(trust_radius=like(settings.trust_radius, state.trust_radius))
    average, is_sampled = state.average, _is_sampled(state.clock, moment)

    def sample(old: tuple[RegressionState, jax.Array, jax.Array]) -> Any:
        query = average.query(params)
        sampled = _observe(old[0], grads, query, settings.weight_power, is_sampled)
        return in_place(
            moment.is_last,
            lambda now: _end_epoch(now[0], query, moment.newton_rate, settings.bounds),
            (sampled, *old[1:]),
        )

    start = state, jnp.zeros_like(average.lag), jnp.array(False)
    state, share, restarts = in_place(in_any_lane(is_sampled), sample, start)
    # After an exact Newton step, the past describes a place that the weights have left.
    average = average.shortened(jnp.where(restarts, 0, 1))
    rates, points = average.rates(settings.momentum), average.locate(params)
    if state.factor:
        rates = rates._replace(step=rates.step * state.factor.multiplier)
    ends = points.query, state.regression.centroid
    jump = trees.each(_jump, *ends, given=share)
    seen = (
        trees.each(_gradient_after, grads, *ends, given=share),
        points.for_base(rates, params, jump),
    )
    return state._replace(average=average), _Plan(points, rates, jump), seen


def _is_sampled(clock: Clock, moment: Moment) -> jax.Array:
    """Curvature changes ever more slowly, so later epochs skip gradients, which saves passes."""
    length = jnp.asarray(moment.steps_per_epoch, jnp.int32)
    longest = jnp.clip(length // FEWEST_SAMPLES, 1, LONGEST_STRIDE)
    stride = jnp.where(clock.epoch > 0, longest, 1)
    return moment.is_last | ((length - 1 - clock.step_in_epoch) % stride == 0)


def _observe(
    state: RegressionState, grads: Tree, query: Tree, power: ArrayLike, is_sampled: jax.Array
) -> RegressionState:
    """The gradient of a weight that stands still has no say, since the base may have frozen it."""
    operands = query, state.average.previous, grads

    def squares(y: jax.Array, previous: jax.Array, grad: jax.Array) -> norms.Squares:
        return norms.Squares.of(_if_moving(y, previous, grad, True))

    size = norms.sum_of(squares, *operands).norm
    counts = (
        is_sampled & size.is_finite & (size.scaled > 0) & (state.average.window.recent_step > 0)
    )
    t = like(state.clock.step_in_epoch + 1, size.scaled)
    weight = jnp.where(counts, t ** like(power, t), 0)
    share, usable = state.regression.share(weight), trees.each(_if_moving, *operands, given=counts)
    return state._replace(
        regression=state.regression.observe(usable, query, weight),
        sizes=state.sizes.observe(size.value, share),
        mean_step=trees.blend(state.mean_step, state.average.window.recent_step, share),
    )


def _end_epoch(
    state: RegressionState, query: Tree, newton_rate: ArrayLike, bounds: Bounds | None
) -> tuple[RegressionState, jax.Array, jax.Array]:
    """Also returns the share of the Newton step that is taken, and whether the fit was exact."""
    fit, average, slopes = state.regression, state.average, settled(state.regression.slopes())
    curvature = fit.trusted(slopes, state.trust_radius)
    share, is_exact = confidence(fit, state.sizes)
    # On a path that oscillates, a step would add energy as often as it takes some.
    oscillates = jnp.where(is_exact, average.window.trend >= 0, share > MOST_UNDER_NOISE)
    # Steps that have died away have come nearer than a noisy fit of the whole epoch can.
    is_annealed = average.window.recent_step < ANNEALED * state.mean_step
    # ḡ lags the path as the average does, so a step along it takes damping from the base too.
    share *= jnp.where(is_exact, 1, jnp.where(is_annealed, 0, average.damping.allowed))
    has_stopped = average.lag == 1
    newton_rate = like(newton_rate, share)
    share = jnp.where((newton_rate > 0) & ~oscillates & ~has_stopped, share, 0)
    reached = settled(fit.newton_point(query, curvature, newton_rate, share))
    ended = state._replace(
        regression=fit._replace(centroid=reached, total_weight=jnp.zeros_like(share)),
        sizes=state.sizes._replace(samples=trees.new_count()),
        newton_norm=norms.distance(reached, query),
        factor=state.factor.tuned(slopes, bounds) if state.factor and bounds else None,
    )
    return ended, share, is_exact & (share > 0)


@jax.jit
def _after_base(
    state: RegressionState,
    grads: Tree,
    params: Tree,
    moment: Moment,
    settings: Settings,
    plan: _Plan,
    steps: Tree,
) -> tuple[Tree, RegressionState]:
    average, reading = state.average.advance(plan.points, plan.rates, grads, steps, plan.jump)
    average = average.with_drift(plan.points.query, plan.rates, reading)
    clock, tuning = state.clock.tick(moment.is_last), state.factor
    if tuning:
        wanted = factor.annealed(tuning.gamma.value, clock.step_in_epoch, moment.steps_per_epoch)
        shortening = average.rates(settings.momentum).step
        tuning = tuning.after(reading.slope, wanted, average.window.trend, shortening)
    return average.updates(grads, params), state._replace(
        clock=clock, drops=state.drops.after(reading.is_finite), average=average, factor=tuning
    )


def _if_moving(y: jax.Array, previous: jax.Array, grad: jax.Array, counts: Any) -> jax.Array:
    return jnp.where(counts & (abs(y - previous) > 0), like(grad, y), 0)


def _jump(y: jax.Array, reached: jax.Array, share: jax.Array) -> jax.Array:
    return jnp.where((share > 0) & jnp.isfinite(y), reached - y, 0)


def _gradient_after(
    grad: jax.Array, y: jax.Array, reached: jax.Array, share: jax.Array
) -> jax.Array:
    """What the fit expects once the Newton step is taken."""
    return jnp.where(reached != y, (1 - share) * grad, grad)
