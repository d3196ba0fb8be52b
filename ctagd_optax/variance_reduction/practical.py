"""The default variant of both methods: the paper's estimates, with steps at a scale of their own.

Phases of momentum and of STORM take turns on one path. The answer is its running average, which
after each phase must hold its own against a random iterate. docs/guarantees.md has the rates.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.window import Window
from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import pace, phases
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.choice import Choice, Turn
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.metric import Metric
from ctagd_optax.variance_reduction.pace import Pace
from ctagd_optax.variance_reduction.phases import Phase
from ctagd_optax.variance_reduction.query import Query, for_params
from ctagd_optax.variance_reduction.samples import Key, SampleStream, key_at
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in, progress
from ctagd_optax.variance_reduction.storm_check import StormCheck

BETA = 0.1  # Until the paper's β, times 4, is smaller.
WEIGHT_POWER = 2.0
TEST_CHANCE = 1 / 16  # That a step tests for noise, until some is found.
BASELINE_STEPS = 20  # At the end of a momentum phase, which measure what STORM must match.
LEASH = 1e6  # In units of distance / √t, how far the average may travel between two validations.


class PracticalState(NamedTuple):
    """State of `adaptive_vr` and `anytime_vr`."""

    stage: jax.Array
    budget: jax.Array | None  # At the last update.
    phase: Phase
    samples: SampleStream
    drops: Drops
    query: Query
    estimator: Estimator
    metric: Metric
    pace: Pace
    is_noisy: jax.Array
    storm: StormCheck
    average: Tree
    window: Window
    leash: jax.Array  # The share of it that the average has used in this phase.
    reservoir: Reservoir
    validation: Validation
    choice: Choice
    step_length: jax.Array
    same_sample: Any = None

    @classmethod
    def start(cls, params: Tree, key: Key, budget: int | None) -> "PracticalState":
        return cls(
            stage=trees.new_count(int(Stage.DIRECT)),
            budget=None if budget is None else trees.new_count(budget),
            phase=Phase.start(budget),
            samples=SampleStream.start(key),
            drops=Drops.start(),
            query=Query.start(params),
            estimator=Estimator.start(params),
            metric=Metric.start(params),
            pace=Pace.start(params),
            is_noisy=jnp.array(False),
            storm=StormCheck.start(params),
            average=trees.new_buffer(params),
            window=Window.start(params),
            leash=jnp.zeros((), trees.wide_dtype(params)),
            reservoir=Reservoir.start(params, key, stream=1),
            validation=Validation.start(params),
            choice=Choice.start(params),
            step_length=jnp.zeros((), trees.wide_dtype(params)),
        )

    @property
    def buffer(self) -> Tree:
        return self.query.point

    @property
    def norms(self) -> jax.Array:
        return self.choice.norms

    @property
    def is_done(self) -> jax.Array:
        return is_in(self.stage, Stage.DONE)

    def answer(self, params: Tree) -> Tree:
        shows_average = self.choice.is_feasible & ~self.is_done
        return self.drops.or_nan(
            trees.where(shows_average, for_params(self.average, params), params)
        )

    def diagnostics(self) -> dict[str, jax.Array]:
        age = self.samples.gradients - self.choice.winner_at
        return progress(self) | {"winner": self.choice.winner, "winner_age": age}


class _Visit(NamedTuple):
    """One gradient, and where it was taken.

    The trees are worked out where they are used, since a branch stores those that it closes over.
    """

    query: Query
    params: Tree
    given: Tree
    clip: jax.Array  # The factor on it.
    size: jax.Array
    is_finite: jax.Array
    t: jax.Array  # From 1.
    step_scale: jax.Array
    multiplier: jax.Array  # On the step: `step_scale` and the final decay.

    @property
    def here(self) -> Tree:
        return self.query.here(self.params)

    @property
    def grads(self) -> Tree:
        """Clipped, or zeros if it is not finite."""
        return trees.scale(self.clip, trees.zero_unless(self.is_finite, trees.widen(self.given)))


class _Sums(NamedTuple):
    """Over the tree, with x₁ the first point and s an entry's share of the gradient's RMS."""

    slope: jax.Array  # ⟨g, x − average⟩.
    descent: jax.Array  # ⟨g, x₁ − x⟩.
    spread: jax.Array  # Σ s·|x − x₁|,
    square_spread: jax.Array  # and Σ s·|x − x₁|².
    square_lead: jax.Array  # ‖x − average‖².
    square_direction: jax.Array


@functools.partial(jax.jit, static_argnames="budget")
def step(
    state: PracticalState,
    grads: Tree,
    params: Tree,
    step_scale: ArrayLike,
    same_sample: ArrayLike,
    weight_decay: ArrayLike,
    decayed: Tree,
    budget: int | None,
) -> tuple[Tree, PracticalState]:
    """`decayed` is like `params`, with 0 for the weights that are spared the decay."""
    before = state = _under(state, budget)
    was_asked = (state.samples.gradients > 0) & ~state.is_done
    query, norm = state.query.arrive(params, grads, was_asked)
    state = state._replace(query=query)
    visit = _visit(state, params, grads, norm, step_scale, budget)

    state = _estimate(state, visit, same_sample)
    sums = _sums(state, visit)
    state = _follow_path(state, visit, sums)
    state, point = _descend(state, visit, jnp.sqrt(sums.square_direction), weight_decay, decayed)
    state, point = _validate(state, visit, point, before.pace.stride == 0, budget)
    state = _next_stage(state, visit.t, budget)

    updates, query = query.ask(point, grads, params)
    counters = state.samples.advance(is_in(state.stage, Stage.STORM_CLOSE)), state.drops
    samples, drops = trees.where(before.is_done, (before.samples, before.drops), counters)
    updates = trees.zero_unless(~before.is_done, updates)
    return drops.or_nan(updates), state._replace(query=query, samples=samples, drops=drops)


def _under(state: PracticalState, budget: int | None) -> PracticalState:
    """A state that was saved under another budget starts a new phase, if it needs one."""
    count = state.samples.gradients
    resumes = state.is_done & (budget is None or count < budget)
    replans = resumes | (~state.is_done & ~state.phase.fits(budget))
    return state._replace(
        stage=jnp.where(replans, int(Stage.ADAGRAD), state.stage),
        budget=None if state.budget is None else trees.new_count(budget or 0),
        phase=trees.where(replans, Phase.after(count, jnp.array(False), budget), state.phase),
    )


def _visit(
    state: PracticalState,
    params: Tree,
    grads: Tree,
    norm: Norm,
    step_scale: ArrayLike,
    budget: int | None,
) -> _Visit:
    count = state.samples.gradients
    size = jnp.where(norm.is_finite, jnp.minimum(norm.value, state.metric.limit), 0)
    clip = jnp.where(norm.is_finite & (size < norm.value), size / norm.value, 1)
    scale = like(step_scale, size)
    multiplier = scale * phases.decay(count, budget, size.dtype)
    t = like(count, size) + 1
    return _Visit(state.query, params, grads, clip, size, norm.is_finite, t, scale, multiplier)


def _betas(state: PracticalState, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """β_S and β_V."""
    momentum = jnp.where(state.is_noisy, 4 * t ** (-1 / 2), 1)
    return jnp.minimum(momentum, BETA), jnp.minimum(4 * t ** (-2 / 3), BETA)


def _estimate(state: PracticalState, visit: _Visit, same_sample: ArrayLike) -> PracticalState:
    """Takes the gradient into v, or sets it aside."""
    at, estimator = functools.partial(is_in, state.stage), state.estimator
    closes = at(Stage.STORM_CLOSE) & estimator.can_close(visit.is_finite, same_sample)
    is_test = at(Stage.TEST) & estimator.is_holding & visit.is_finite
    mixes = at(Stage.ADAGRAD, Stage.TEST) & visit.is_finite
    is_baseline = mixes & (state.phase.path_end - state.samples.gradients <= BASELINE_STEPS)
    is_first = mixes & (state.metric.seen < 3)  # A zero head hides the layers below it, once.
    holds = at(Stage.DIRECT, Stage.STORM_OPEN) & visit.is_finite
    share = jnp.where(holds, 1, state.validation.share(at(Stage.VALIDATE) & visit.is_finite))

    momentum_beta, storm_beta = _betas(state, visit.t)
    follows_storm = mixes & (state.storm.pairs > 0)
    is_spoiled = follows_storm & state.storm.fails(momentum_beta, storm_beta)
    restarts = state.metric.began_with_an_outlier(visit.size)
    beta = jnp.maximum(momentum_beta, 1 / (state.metric.seen + 1))  # A mean, at first.
    beta = jnp.where(mixes, jnp.where(restarts, 1, beta), 0)
    kept = trees.zero_unless(~is_spoiled, estimator.value)
    estimator = Estimator(kept, estimator.held, is_holding=jnp.array(False))
    estimator = estimator.observe(visit.grads, beta, closes=False)

    def terms(g: jax.Array, x: jax.Array, v: jax.Array, held: jax.Array) -> list[Any]:
        residual = norms.squared_gaps(jnp.where(closes, held, g), v)
        return [residual, norms.squared_gaps(held, g), jnp.where(g != 0, x, 0) ** 2, g != 0]

    def rare(old: tuple[Estimator, list[jax.Array]]) -> tuple[Estimator, list[jax.Array]]:
        estimator, grads = old[0], visit.grads
        *gaps, square, count = norms.sum_of(
            terms, grads, visit.here, estimator.value, estimator.held
        )
        found = [*(gap.norm.value for gap in gaps), pace.first_distance(square, count)]
        estimator = estimator.observe(grads, jnp.where(closes, storm_beta, 0), closes)
        return estimator.hold(grads, share), found

    estimator, (residual, gap, first_distance) = in_place(
        closes | is_test | is_baseline | is_first | (share > 0),
        rare,
        (estimator, [jnp.zeros_like(visit.t)] * 3),
    )
    residual = jnp.where(beta < 1, residual / (1 - beta), 0)  # As it was before g was mixed in.
    storm = trees.where(is_baseline, state.storm.after_momentum(residual), state.storm)
    storm = trees.where(follows_storm, optax.tree.zeros_like(storm), storm)
    distance = jnp.maximum(state.pace.distance, jnp.where(is_first, first_distance, 0))
    return state._replace(
        drops=state.drops.after(visit.is_finite),
        pace=state.pace._replace(distance=distance),
        estimator=estimator,
        metric=state.metric.observe(visit.grads, visit.size, mixes),
        is_noisy=state.is_noisy | (is_test & (gap > 1e-3 * visit.size / jnp.sqrt(visit.t))),
        storm=trees.where(closes, storm.after_pair(residual, gap), storm),
        validation=state.validation.after(at(Stage.VALIDATE), visit.is_finite, visit.size),
    )


def _sums(state: PracticalState, visit: _Visit) -> _Sums:
    def terms(g: Any, x: Any, average: Any, origin: Any, shares: Any, v: Any) -> _Sums:
        lead, way = x - average, x - origin
        spread, direction = jnp.sqrt(shares) * abs(way), state.metric.direction(v, shares)
        return _Sums(g * lead, -g * way, spread, spread * abs(way), lead**2, direction**2)

    points = visit.here, state.average, state.choice.origin
    return norms.sum_of(terms, visit.grads, *points, state.metric.shares, state.estimator.value)


def _follow_path(state: PracticalState, visit: _Visit, sums: _Sums) -> PracticalState:
    """A new point of the path, if its gradient is finite, informs the pace and both candidates."""
    count, metric, old = state.samples.gradients, state.metric, state.pace
    is_new = is_in(state.stage, Stage.ADAGRAD, Stage.TEST, Stage.STORM_CLOSE) & visit.is_finite

    # The steps sum to about Σ η·g over the RMS, which spares a buffer for that sum.
    gradient_sum = metric.size * sums.spread
    travelled = jnp.where(gradient_sum > 0, sums.square_spread / sums.spread, 0)
    slope, descent, lead = map(jnp.nan_to_num, (sums.slope, sums.descent, sums.square_lead))
    new = old.after(
        descent, gradient_sum, travelled, slope, state.window.lags, visit.t, visit.multiplier
    )
    # A mean of few points, or of far shorter steps, does not show what projections do to the next.
    is_untested = (state.window.age < 10) | (new.distance > old.distance)
    is_untested &= state.query.drift > 1e-3 * state.step_length
    is_feasible = state.choice.is_feasible & ~(is_new & is_untested)

    share = jnp.where(is_new & (state.leash < 1), state.window.share(WEIGHT_POWER), 0)
    # This also shows XLA that the sums come before the average is overwritten, which spares a copy.
    share = jnp.where(jnp.isnan(sums.square_lead), 0, share)
    travel = share * norms.root(lead) * jnp.sqrt(visit.t)
    window = state.window.after(old.stride * visit.step_scale, slope, share)
    return state._replace(
        pace=trees.where(is_new & ~state.phase.is_storm & (old.stride > 0), new, old),
        average=trees.approach(state.average, visit.here, jnp.where(count == 0, 1, share)),
        window=window.shortened(jnp.where(is_new, window.kept, 1)),
        leash=state.leash + jnp.where(old.distance > 0, travel / (LEASH * _reach(state)), 0),
        reservoir=state.reservoir.draw(is_new, visit.multiplier, count),
        choice=state.choice._replace(is_feasible=is_feasible),
    )


def _reach(state: PracticalState) -> jax.Array:
    """The length of a move by `distance` in every entry."""
    return state.pace.distance * max(optax.tree.size(state.average), 1) ** 0.5


def _descend(
    state: PracticalState, visit: _Visit, size: jax.Array, weight_decay: ArrayLike, decayed: Tree
) -> tuple[PracticalState, Tree]:
    """The path's next point: a step along v in the metric, or a retreat towards the average."""
    at, metric, value = functools.partial(is_in, state.stage), state.metric, state.estimator.value
    moves = at(Stage.ADAGRAD, Stage.TEST, Stage.STORM_OPEN) & visit.is_finite
    # One bad gradient may be its batch's fault. Two in a row are the point's.
    is_stuck = (state.drops.in_a_row > 1) & ~at(Stage.VALIDATE)
    found = trees.where(is_stuck & (state.drops.in_a_row == 2), state.pace.backed_off(), state.pace)

    length, is_storm = found.rate(visit.t) * size, state.phase.is_storm
    stride = trees.blend(found.stride, length, jnp.where(moves & ~is_storm, 0.1, 0))
    length = jnp.where(is_storm, jnp.minimum(length, pace.STORM_STRIDE * stride), length)
    order = like(jnp.select([is_storm, state.is_noisy], [2 / 3, 3 / 4], 1 / 2), length)
    length = pace.in_band(length, visit.t, order) * visit.multiplier
    length = jnp.where(moves & (size > 0), length, 0)
    rate = trees.saturate(jnp.where(size > 0, length / size, 0))
    shrink = jnp.where(moves, like(weight_decay, rate) * found.rate(visit.t) * visit.multiplier, 0)
    decayed = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), decayed)

    def next_point(x: jax.Array, v: jax.Array, s: jax.Array, mean: jax.Array, d: Any) -> jax.Array:
        onward = x - (like(rate, x) * metric.direction(v, s) + like(shrink, x) * like(d, x))
        return jnp.where(is_stuck, x + (mean - x) / 2, onward)

    return state._replace(
        pace=found._replace(stride=stride), step_length=jnp.where(moves, length, state.step_length)
    ), jax.tree.map(next_point, visit.here, value, metric.shares, state.average, decayed)


def _validate(
    state: PracticalState,
    visit: _Visit,
    point: Tree,
    is_first: jax.Array,
    budget: int | None,
) -> tuple[PracticalState, Tree]:
    """Steers to the average, to the random iterate, and back; and keeps the points that are due."""
    count = state.samples.gradients
    turn = Turn.of(state.phase, count, budget, state.is_done, is_first)

    def rare(old: tuple[Tree, Tree, Reservoir, Choice]) -> tuple[Tree, Tree, Reservoir, Choice]:
        point, average, reservoir, choice = old
        reservoir = reservoir.take(visit.here, count)
        choice = choice.note(turn, visit.here, point, visit.params, average)
        choice, wins = choice.judge(turn, state.validation, state.estimator.held, reservoir)
        average = trees.where(wins, reservoir.point, average)
        return choice.steer(turn, point, average, reservoir.point), average, reservoir, choice

    point, average, reservoir, choice = in_place(
        turn.is_due | state.reservoir.wants(count),
        rare,
        (point, state.average, state.reservoir, state.choice),
    )
    return state._replace(
        average=average,
        reservoir=reservoir.reopened(turn.returns),
        choice=choice,
        validation=state.validation.cleared(turn.between | turn.returns),
        leash=jnp.where(turn.returns, 0, state.leash),
    ), point


def _next_stage(state: PracticalState, t: jax.Array, budget: int | None) -> PracticalState:
    at, used = functools.partial(is_in, state.stage), state.samples.gradients + 1
    returns = state.phase.visits(used)[2]
    gives_up = at(Stage.STORM_CLOSE) & state.storm.fails(*_betas(state, t))
    gives_up &= used < state.phase.path_end
    # Without noise, STORM would only halve the steps.
    is_storm = returns & ~state.phase.is_storm & state.is_noisy
    phase = trees.where(returns | gives_up, Phase.after(used, is_storm, budget), state.phase)

    left = phase.path_end - used
    coin = jax.random.uniform(jax.random.fold_in(key_at(state.reservoir.key, used), 1))
    stage = first_match(
        (at(Stage.DONE) | (budget is not None and used >= budget), Stage.DONE),
        (left <= 0, Stage.VALIDATE),
        (at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
        (at(Stage.DIRECT), Stage.TEST),
        (phase.is_storm & (left >= 2), Stage.STORM_OPEN),
        ((coin < TEST_CHANCE) & ~state.is_noisy & (left >= 2), Stage.DIRECT),
        otherwise=Stage.ADAGRAD,
    )
    return state._replace(stage=stage, phase=phase)
