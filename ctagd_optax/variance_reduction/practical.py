"""The default variant of both methods.

An estimate of the gradient, by momentum or by STORM, gives a direction. The run's own bound on the
distance to a minimum gives the rate, and the answer is the running average of the path.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import Average
from ctagd_optax.averaging.damping import Reading
from ctagd_optax.common import extra_arguments, norms, trees
from ctagd_optax.common.branching import in_any_lane, in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import scaling
from ctagd_optax.variance_reduction.distance import Distance
from ctagd_optax.variance_reduction.samples import Key, SampleStream
from ctagd_optax.variance_reduction.scaling import GradientScale
from ctagd_optax.variance_reduction.stages import Stage, progress
from ctagd_optax.variance_reduction.trial import Turn, is_trial_due

BETA = 0.1  # The newest gradient's share in the momentum.
SLOWING = 200  # After this many gradients, the rate falls like their inverse root,
DECAYING = 0.25  # and over this last share of the run, quadratically to 0.
# For `Average.rates`. A user's direction gets no outer momentum: it may have a long one of its own.
AVERAGING, PLAIN_AVERAGING = (0.9, 0.0, 4.0), (0.0, 9.0, 1.0)
EARLY = 4  # The gradients that measure the weights and the direction.
DENSE, LONGEST_STRIDE = 64, 8  # Each such stretch spaces the distance's gradients by one more.


class TuningFreeState(NamedTuple):
    """State of `adaptive_vr` and `anytime_vr`."""

    turn: Turn
    budget: jax.Array | None  # At the last update.
    samples: SampleStream
    drops: Drops
    scale: GradientScale
    estimate: Tree  # In a trial, the sum of its gradients with their signs.
    distance: Distance
    average: Average
    is_feasible: jax.Array  # Whether the user's chain let the average be, at the last trial.
    changed_at: jax.Array  # The gradient at which the data last changed, which starts a new run.
    rate: jax.Array  # The largest among the leaves, at the last step.
    step_length: jax.Array
    direction_size: jax.Array  # Of a typical entry of the first directions.
    mean_squares: Tree  # For the default direction, or else
    direction: optax.OptState  # the state of the user's.
    same_sample: Any = None

    @classmethod
    def start(cls, params: Tree, key: Key, budget: int | None, direction: Any) -> "TuningFreeState":
        scalar = functools.partial(jnp.zeros, (), trees.wide_dtype(params))
        return cls(
            turn=Turn.start(),
            budget=None if budget is None else trees.new_count(budget),
            samples=SampleStream.start(key),
            drops=Drops.start(),
            scale=GradientScale.start(params),
            estimate=trees.new_buffer(params),
            distance=Distance.start(params),
            average=Average.start(params),
            is_feasible=jnp.array(False),
            changed_at=trees.new_count(),
            rate=scalar(),
            step_length=scalar(),
            direction_size=scalar(),
            mean_squares=None if direction else trees.new_buffer(params),
            direction=direction.init(trees.new_buffer(params)) if direction else None,
        )

    @property
    def buffer(self) -> Tree:
        return self.estimate

    @property
    def is_done(self) -> jax.Array:
        return self.turn.at(Stage.DONE)

    def answer(self, params: Tree) -> Tree:
        is_params = self.is_done | self.turn.is_at_the_average
        mean = self.average.locate(params).mean
        answer = trees.where(self.is_feasible, mean, self.average.answer(params))
        return self.drops.or_nan(trees.where(~is_params, answer, params))

    def diagnostics(self) -> dict[str, jax.Array]:
        return progress(self, self.turn.stage, ~self.turn.is_at_the_average) | {
            "rate": self.rate,
            "window": self.average.window.age,
        }


class Settings(NamedTuple):
    """Their values at this update."""

    step_scale: ArrayLike
    same_sample: ArrayLike
    weight_decay: Tree  # A number for each leaf.


class _Gradient(NamedTuple):
    factor: jax.Array  # That clips it; 0 if it is not to be used.
    is_finite: jax.Array
    is_usable: jax.Array
    moves: jax.Array  # Whether this update takes a step.


def step(
    state: TuningFreeState,
    grads: Tree,
    params: Tree,
    settings: Settings,
    budget: int | None,
    direction: optax.GradientTransformation | None,
    extra: dict[str, Any],
) -> tuple[Tree, TuningFreeState]:
    inner, state = state.direction, state._replace(direction=None)
    state, gradient, steps = _estimate(state, grads, settings.same_sample, budget)
    if direction:
        steps, inner = extra_arguments.update(direction, steps, inner, trees.widen(params), **extra)
    updates, state = _descend(state, grads, params, gradient, steps, settings, budget)
    return updates, state._replace(direction=inner)


@functools.partial(jax.jit, static_argnames="budget")
def _estimate(
    state: TuningFreeState, grads: Tree, same_sample: ArrayLike, budget: int | None
) -> tuple[TuningFreeState, _Gradient, Tree]:
    """Also returns the default direction, or what the user's is to be given."""
    count, has_own_direction = state.samples.gradients, state.mean_squares is None
    resumes = state.is_done & (budget is None or count < budget)
    turn = trees.where(resumes, Turn.start(), state.turn)

    size = like(norms.largest(lambda entry: entry, grads), state.rate)
    scale, factor = state.scale.after(jnp.where(turn.at(Stage.DONE), 0, size))
    is_usable = jnp.isfinite(size) & (jnp.asarray(same_sample, bool) | ~turn.repeats_sample)
    moves = is_usable & (scale.seen > 1) & turn.at(Stage.MOMENTUM, Stage.STORM_OPEN)
    scaled = scale.applied(grads, factor)

    mixes, seen = moves & turn.at(Stage.MOMENTUM), jnp.maximum(scale.seen - 1, 1)
    beta = 1 if has_own_direction else jnp.maximum(BETA, 1 / seen)  # It has its own momentum.
    estimate = trees.blend(state.estimate, scaled, jnp.where(mixes, beta, 0))
    state = state._replace(turn=turn, scale=scale, estimate=estimate)
    gradient = _Gradient(factor, jnp.isfinite(size), is_usable, moves)
    if has_own_direction:
        return state, gradient, trees.zero_unless(moves, estimate)
    recent = jnp.clip(like(count - state.changed_at, seen), 1, seen)
    squares = scaling.mean_squares(state.mean_squares, scaled, recent, moves)
    estimate, squares = settled((estimate, squares))
    state = state._replace(estimate=estimate, mean_squares=squares)
    return state, gradient, jax.tree.map(scaling.over_rms, estimate, squares)


@functools.partial(jax.jit, static_argnames="budget")
def _descend(
    state: TuningFreeState,
    grads: Tree,
    params: Tree,
    gradient: _Gradient,
    directions: Tree,
    settings: Settings,
    budget: int | None,
) -> tuple[Tree, TuningFreeState]:
    was_done, count = state.is_done, state.samples.gradients
    drops = trees.where(was_done, state.drops, state.drops.after(gradient.is_finite))

    t = like(count, state.rate)
    longest = state.distance.values.max()
    rate = like(settings.step_scale, t) * longest * jax.lax.rsqrt(1 + t / SLOWING)
    if budget is not None:
        left, run = (like(jnp.maximum(budget - x, 1), t) for x in (count, state.changed_at))
        rate *= jnp.minimum(left / (DECAYING * run), 1) ** 2
    # A point with no finite gradient stays out of the average.
    lag = jnp.where(gradient.is_finite | (count == 0), state.average.lag, 1)

    def arrive_at_the_average(_: Any) -> Any:
        """It rests there. Saying so here also tells XLA that these reads come first."""
        return ~state.average.is_edited(params), jnp.zeros_like(rate), jnp.ones_like(lag)

    elsewhere = state.is_feasible, jnp.where(gradient.moves, rate, 0), lag
    is_feasible, rate, lag = in_place(state.turn.place == 1, arrive_at_the_average, elsewhere)
    size = jnp.where(state.direction_size != 0, state.direction_size, 1)
    own_rates = list(rate * (state.distance.values / longest))[: len(jax.tree.leaves(params))]
    own_rates = jax.tree.unflatten(jax.tree.structure(params), own_rates)
    operands = trees.widen(params), directions, own_rates, settings.weight_decay
    steps = trees.each(_step, *operands, given=size)

    average = state.average._replace(lag=lag)
    rates = average.rates(*(PLAIN_AVERAGING if state.mean_squares is None else AVERAGING))
    points = average.locate(params)
    # It is known whether this update moves, so the drift needs no pass of its own.
    drifts = (rate > 0) & (state.scale.seen > EARLY)
    steps = points.drifted(steps, jnp.where(drifts, rates.drift / rates.step, 0))
    average, reading = average.advance(
        points, rates, state.scale.applied(grads, gradient.factor), steps
    )

    state = state._replace(
        budget=None if state.budget is None else trees.new_count(budget or 0),
        drops=drops,
        distance=state.distance.backed_off(~was_done & (drops.in_a_row == 2)),
        average=average,
        is_feasible=is_feasible,
        changed_at=jnp.where(state.scale.has_jumped, count, state.changed_at),
        rate=jnp.where(gradient.moves, rate, state.rate),
        step_length=jnp.where(gradient.moves, norms.root(reading.step_square), state.step_length),
        direction_size=_direction_size(state, reading, rate / size),
    )
    state = _look_back(state, grads, gradient, points.query, rate, budget)
    samples = trees.where(was_done, state.samples, state.samples.advance(state.turn.repeats_sample))
    updates = trees.zero_unless(~was_done, state.average.updates(grads, params))
    return drops.or_nan(updates), state._replace(samples=samples)


def _step(
    param: jax.Array, direction: jax.Array, rate: jax.Array, decay: jax.Array, size: jax.Array
) -> jax.Array:
    step = like(direction, param) / size + norms.if_finite(like(decay, param) * param)
    return jnp.where(rate != 0, -like(rate, step) * step, 0)


def _direction_size(state: TuningFreeState, reading: Reading, rate: jax.Array) -> jax.Array:
    """It is negative for a direction that points downhill, as a whole optimizer's does."""
    old, typical = state.direction_size, reading.step_square / reading.step_sum / rate
    counts = (reading.step_square > 0) & ((old == 0) | (state.scale.seen <= EARLY))
    sign = jnp.where(old == 0, reading.work, old)
    return jnp.where(counts, jnp.copysign(jnp.maximum(abs(typical), abs(old)), sign), old)


def _look_back(
    state: TuningFreeState,
    grads: Tree,
    gradient: _Gradient,
    point: Tree,
    rate: jax.Array,
    budget: int | None,
) -> TuningFreeState:
    """All that is not needed on every update: the distance, STORM, and hops to the average."""
    turn, scale, count = state.turn, state.scale, state.samples.gradients
    used, window = optax.safe_increment(count), state.average.window
    ends = ~state.is_done & (budget is not None and used >= budget)
    stride = jnp.minimum(count // DENSE + 1, LONGEST_STRIDE)
    measures = (scale.seen <= EARLY) | (turn.at(Stage.MOMENTUM) & (count % stride == 0))
    # One bad gradient may be its batch's fault. Two in a row are the point's.
    is_stuck = (state.drops.in_a_row > 1) & turn.at(Stage.MOMENTUM)
    may_turn = ends | is_stuck | is_trial_due(used) | ~turn.at(Stage.MOMENTUM, Stage.DONE)

    def measured(old: Distance) -> Distance:
        old = old._replace(origin=settled(trees.where(scale.seen <= 1, point, old.origin)))
        scaled = scale.applied(grads, gradient.factor)
        weight = jnp.where(measures, like(stride, rate) * rate, 0)
        new = old.after(scaled, point, weight, scale.seen <= EARLY)
        return new._replace(values=jnp.where(measures, new.values, old.values))

    def turned(old: tuple[Turn, Tree, Average]) -> tuple[Turn, Tree, Average]:
        _, estimate, average = old
        t = jnp.maximum(like(used, rate), 1)
        estimate = turn.mixed(estimate, scale.applied(grads, gradient.factor), t)
        size = like(norms.largest(lambda entry: entry, estimate), rate) / scale.usual
        new = turn.after(size, gradient.is_usable, window, used, ends)

        # A trial swaps the path's point with the average, and back. STORM starts at the average,
        # where the gradient is about 0, and a budget ends there.
        starts = turn.at(Stage.STORM_TRIAL) & new.at(Stage.STORM_OPEN)
        swaps = ~ends & (new.is_at_the_average != turn.is_at_the_average)
        hops = swaps | starts | (ends & ~turn.is_at_the_average)
        here, share = average.asked, average.lag * jnp.where(hops, 1, jnp.where(is_stuck, 0.5, 0))
        average = average._replace(
            asked=trees.approach(here, average.previous, share),
            previous=trees.where(swaps, here, average.previous),
        )
        gives_up = new.at(Stage.MOMENTUM, Stage.DONE) & ~turn.at(Stage.MOMENTUM)
        return new, trees.zero_unless(~(starts | gives_up), estimate), average

    def rare(old: tuple[Distance, Any]) -> tuple[Distance, Any]:
        distance = in_place(in_any_lane(measures), measured, old[0])
        return distance, in_place(in_any_lane(may_turn), turned, old[1])

    start = state.distance, (turn, state.estimate, state.average)
    distance, (turn, estimate, average) = in_place(in_any_lane(measures | may_turn), rare, start)
    return state._replace(distance=distance, turn=turn, estimate=estimate, average=average)
