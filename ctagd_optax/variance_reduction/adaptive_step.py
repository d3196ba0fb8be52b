"""Algorithm 1's state and its update, in both variants."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import candidates
from ctagd_optax.variance_reduction.budget_plan import Plan
from ctagd_optax.variance_reduction.candidates import Reservoir
from ctagd_optax.variance_reduction.constants import SMALL_GRADIENT
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.samples import Key, Samples
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in, stage_diagnostics
from ctagd_optax.variance_reduction.tournament import Tournament, choose, norm_diagnostics


class AdaptiveState(NamedTuple):
    """State of `adaptive_vr`."""

    stage: jax.Array
    samples: Samples
    query: Query  # Also the path's iterate, until validation.
    estimator: Estimator  # During validation, its value is the mean gradient.
    first: Reservoir  # X_G.
    second: Reservoir  # X_V.
    average: Tree  # The paper's variant writes only the path's last iterate here.
    has_average: jax.Array
    tournament: Tournament
    winner_at: jax.Array  # The update at which the leader was last part of the path.
    first_phase_end: jax.Array
    noise: jax.Array  # ‖G − G′‖ of the test that failed; 0 while none has.
    storm_noise: jax.Array  # √Σ‖g(x_t) − g(x_{t−1})‖² over STORM's pairs.
    storm_failed: jax.Array

    @classmethod
    def start(cls, params: Tree, key: Key, plan: Plan) -> "AdaptiveState":
        return cls(
            stage=trees.new_count(int(Stage.DIRECT)),
            samples=Samples.start(key),
            query=Query.start(params),
            estimator=Estimator.start(params),
            first=Reservoir.start(params, key, stream=1),
            second=Reservoir.start(params, key, stream=2),
            average=trees.new_buffer(params),
            has_average=jnp.array(False),
            tournament=Tournament.start(params, len(plan.handicaps)),
            winner_at=trees.new_count(),
            first_phase_end=trees.new_count(plan.first_phase_end),
            noise=jnp.zeros((), trees.wide_dtype(params)),
            storm_noise=jnp.zeros((), trees.wide_dtype(params)),
            storm_failed=jnp.array(False),
        )

    def answer(self) -> tuple[jax.Array, Tree]:
        return self.has_average & ~is_in(self.stage, Stage.DONE), self.average

    def diagnostics(self) -> dict[str, jax.Array]:
        is_done = is_in(self.stage, Stage.DONE)
        return {
            **self.samples.diagnostics(),
            **stage_diagnostics(self.stage),
            **norm_diagnostics(self.tournament.norms),
            "winner": jnp.where(is_done, self.tournament.leader, -1),
            "winner_age": jnp.where(is_done, self.samples.gradients - self.winner_at, 0),
            "query_drift": self.query.drift,
        }


@functools.partial(jax.jit, static_argnames="plan")
def step(
    state: AdaptiveState,
    grads: Tree,
    params: Tree,
    step_scale: ArrayLike,
    same_sample: ArrayLike,
    plan: Plan,
) -> tuple[Tree, AdaptiveState]:
    order = InOrder()
    count, is_done = state.samples.gradients, is_in(state.stage, Stage.DONE)
    grad_norm = norms.norm(grads)
    state = state._replace(query=state.query.measure_drift(order, (count > 0) & ~is_done, params))

    state, length = _estimate(order, state, grads, grad_norm, jnp.asarray(same_sample, bool), plan)
    stage = _next_stage(state, plan)
    state = _summarize_path(order, state, params, length, is_in(stage, Stage.VALIDATE), plan)
    descent = state.estimator.step(like(step_scale, length) * length)
    state = state._replace(query=state.query.move(order, ~is_done, params, descent))
    state = _validate(order, state, grad_norm, stage, plan)

    updates, query = state.query.updates(grads, params)
    samples = state.samples.advance(grad_norm.is_finite, is_in(stage, Stage.STORM_CLOSE))
    return (
        jax.tree.map(lambda leaf: jnp.where(is_done, 0, leaf), updates),
        state._replace(
            stage=stage, query=query, samples=optax.tree.where(is_done, state.samples, samples)
        ),
    )


def _estimate(
    order: InOrder,
    state: AdaptiveState,
    grads: Tree,
    grad_norm: Norm,
    same_sample: jax.Array,
    plan: Plan,
) -> tuple[AdaptiveState, jax.Array]:
    """Takes the gradient into v. Returns the length of the step that follows, which may be 0."""
    at = functools.partial(is_in, state.stage)
    used, is_finite, estimator = state.samples.gradients + 1, grad_norm.is_finite, state.estimator
    number = functools.partial(jnp.asarray, dtype=state.noise.dtype)

    is_test = at(Stage.TEST) & is_finite & estimator.is_holding
    is_pair = at(Stage.STORM_CLOSE) & is_finite & estimator.is_holding & same_sample
    gap = estimator.gap(order, is_test | (is_pair & plan.practical), grads)
    fails_test = is_test & (gap > plan.test_threshold)
    storm_noise = trees.saturate(jnp.hypot(state.storm_noise, jnp.where(is_pair, gap, 0)))
    state = state._replace(
        noise=jnp.where(fails_test, gap, state.noise),
        storm_noise=storm_noise,
        storm_failed=state.storm_failed | (is_pair & (storm_noise > _allowance(state, plan))),
        first_phase_end=jnp.where(
            fails_test, plan.first_phase_end_after_switch(used), state.first_phase_end
        ),
    )

    # The practical variant hands its momentum on to STORM, which so starts with less error.
    keeps_momentum = at(Stage.MOMENTUM) | (at(Stage.STORM_START) & plan.practical)
    beta = jnp.where(keeps_momentum & (state.noise > 0), number(plan.momentum_beta), 1)
    beta = jnp.where(at(Stage.VALIDATE), state.tournament.share, beta)
    mixes = at(Stage.DIRECT, Stage.SWITCH, Stage.MOMENTUM, Stage.STORM_START, Stage.VALIDATE)
    estimator = estimator.mix(order, mixes & is_finite, grads, beta)
    estimator = estimator.close_pair(order, is_pair & ~state.storm_failed, grads, plan.storm_beta)
    estimator = estimator.hold(order, at(Stage.DIRECT, Stage.STORM_OPEN) & is_finite, grads)

    length = jnp.select(
        [is_test & ~fails_test, at(Stage.SWITCH, Stage.MOMENTUM) & is_finite, at(Stage.STORM_OPEN)],
        [number(plan.direct_rate), number(plan.momentum_rate), number(plan.storm_rate)],
        number(0),
    )
    return state._replace(estimator=estimator), length * plan.decay(used, length.dtype)


def _allowance(state: AdaptiveState, plan: Plan) -> jax.Array:
    """The `storm_noise` at which STORM's estimate would be worse than momentum's.

    Corrections of size D leave an error of D²/2β_V in v, and momentum has β_S·σ²/2.
    """
    pairs = like((state.samples.gradients - state.first_phase_end) // 2, state.noise)
    sigma = (state.noise + SMALL_GRADIENT) / 2**0.5
    return sigma * jnp.sqrt(pairs * plan.storm_beta * plan.momentum_beta)


def _next_stage(state: AdaptiveState, plan: Plan) -> jax.Array:
    at = functools.partial(is_in, state.stage)
    used = state.samples.gradients + 1
    left = plan.second_phase_end(state.first_phase_end) - used
    in_second_phase = used > state.first_phase_end
    return first_match(
        (at(Stage.DONE) | (left <= -plan.validation), Stage.DONE),
        (left <= 0, Stage.VALIDATE),
        (at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
        (used == state.first_phase_end, Stage.STORM_START),
        (in_second_phase & (left >= 2) & ~state.storm_failed, Stage.STORM_OPEN),
        (at(Stage.DIRECT), Stage.TEST),
        (at(Stage.TEST) & (state.noise == 0), Stage.DIRECT),
        (at(Stage.TEST), Stage.SWITCH),
        otherwise=Stage.MOMENTUM,
    )


def _summarize_path(
    order: InOrder,
    state: AdaptiveState,
    params: Tree,
    length: jax.Array,
    validates_next: jax.Array,
    plan: Plan,
) -> AdaptiveState:
    """Offers the current point to the reservoirs and the average."""
    at = functools.partial(is_in, state.stage)
    count = state.samples.gradients
    here = functools.partial(state.query.reached, params)
    in_first_phase = count < state.first_phase_end
    on_path = ~at(Stage.VALIDATE, Stage.DONE)
    recency = candidates.recency(count + 1) if plan.practical else 0

    first = state.first.offer(
        order, in_first_phase, here, jnp.log(length).astype(jnp.float32) + recency, count
    )
    second = state.second.offer(
        order,
        ~in_first_phase & at(Stage.STORM_START, Stage.STORM_CLOSE, Stage.MOMENTUM),
        here,
        jnp.log(plan.decay(count + 2, jnp.dtype(jnp.float32))) + recency,
        count,
    )
    averages = on_path & (validates_next | plan.practical)
    # Without noise there is nothing to average away, and t = 1 keeps the latest iterate.
    t = jnp.where((state.noise > 0) & plan.practical, count + 1, 1)
    average = candidates.average_in(order, averages, state.average, here, t)
    return state._replace(
        first=first, second=second, average=average, has_average=state.has_average | averages
    )


def _validate(
    order: InOrder, state: AdaptiveState, grad_norm: Norm, stage: jax.Array, plan: Plan
) -> AdaptiveState:
    """Scores a validation gradient, and moves on to the next candidate or the winner when due."""
    tournament = state.tournament.record(
        order,
        is_in(state.stage, Stage.VALIDATE),
        grad_norm,
        state.estimator.value,
        samples=plan.samples,
        handicaps=plan.handicaps,
        beyond_noise=plan.practical,
    )
    points = [state.first.point, state.second.point]
    times = [state.first.kept_at, state.second.kept_at]
    if plan.practical:
        points = [state.average, *reversed(points)]
        times = [trees.new_count(plan.budget - plan.validation), *reversed(times)]

    finishes = is_in(stage, Stage.DONE) & ~is_in(state.stage, Stage.DONE)
    index = jnp.where(finishes, tournament.leader, tournament.candidate)
    point = order.when(
        finishes | (is_in(stage, Stage.VALIDATE) & (tournament.taken == 0)),
        lambda _: choose(index, points),
        state.query.point,
    )
    return state._replace(
        tournament=tournament,
        winner_at=choose(tournament.leader, times),
        query=state.query._replace(point=point),
    )
