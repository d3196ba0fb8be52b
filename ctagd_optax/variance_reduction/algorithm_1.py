"""Algorithm 1 as published: a test for noise, then momentum, then STORM, then validation."""

import bisect
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import rules
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.query import Query, for_params
from ctagd_optax.variance_reduction.samples import Key, SampleStream
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in, published_progress


def phase_lengths(budget: int) -> tuple[int, int]:
    """n and b, in integers, since floats go wrong at perfect cubes."""

    def samples(k: int) -> int:  # ⌈k^(2/3)⌉.
        return bisect.bisect_left(range(k + 1), k * k, key=lambda b: b**3)

    n = bisect.bisect_right(range(budget), budget, key=lambda k: 4 * k + 2 * samples(k)) - 1
    return n, samples(n)


class Algorithm1State(NamedTuple):
    """State of `adaptive_vr(variant="paper")`."""

    stage: jax.Array
    samples: SampleStream
    drops: Drops
    query: Query
    estimator: Estimator
    first: Reservoir  # X_G.
    second: Reservoir  # X_V.
    path_end: Tree  # The answer during validation.
    validation: Validation
    norms: jax.Array  # Of the mean gradients at X_G and X_V; 0 until they are measured.
    first_phase_end: jax.Array  # In gradients.
    step_length: jax.Array
    same_sample: Any = None

    @classmethod
    def start(cls, params: Tree, key: Key, budget: int) -> "Algorithm1State":
        dtype = trees.wide_dtype(params)
        return cls(
            stage=trees.new_count(int(Stage.DIRECT)),
            samples=SampleStream.start(key),
            drops=Drops.start(),
            query=Query.start(params),
            estimator=Estimator.start(params),
            first=Reservoir.start(params, key, stream=1),
            second=Reservoir.start(params, key, stream=2),
            path_end=trees.new_buffer(params),
            validation=Validation.start(params),
            norms=jnp.zeros(2, dtype),
            first_phase_end=trees.new_count(2 * phase_lengths(budget)[0]),
            step_length=jnp.zeros((), dtype),
        )

    @property
    def buffer(self) -> Tree:
        return self.query.point

    @property
    def is_done(self) -> jax.Array:
        return is_in(self.stage, Stage.DONE)

    @property
    def second_wins(self) -> jax.Array:
        return self.norms[..., 1] < self.norms[..., 0]

    def answer(self, params: Tree) -> Tree:
        validates = is_in(self.stage, Stage.VALIDATE)
        return self.drops.or_nan(trees.where(validates, for_params(self.path_end, params), params))

    def diagnostics(self) -> dict[str, jax.Array]:
        kept_at = jnp.where(self.second_wins, self.second.kept_at, self.first.kept_at)
        return published_progress(self) | {
            "winner": jnp.where(self.is_done, self.second_wins.astype(jnp.int32), -1),
            "winner_age": jnp.where(self.is_done, self.samples.gradients - kept_at, 0),
        }


@functools.partial(jax.jit, static_argnames="budget")
def step(
    state: Algorithm1State,
    grads: Tree,
    params: Tree,
    step_scale: ArrayLike,
    same_sample: ArrayLike,
    budget: int,
) -> tuple[Tree, Algorithm1State]:
    n, b = phase_lengths(budget)
    state = _resumed(state, n, b, budget)
    at, count = functools.partial(is_in, state.stage), state.samples.gradients
    number = functools.partial(like, leaf=state.step_length)
    query, grad_norm = state.query.arrive(params, grads, (count > 0) & ~state.is_done)
    is_finite = grad_norm.is_finite
    # Each buffer is touched only at the stages that use it. A branch would store these two trees.
    here = functools.partial(query.here, params)
    usable = functools.partial(rules.usable, grads, is_finite)

    # The direct rounds end for good when two gradients at one point differ.
    is_test = at(Stage.TEST) & is_finite & state.estimator.is_holding
    gap = in_place(is_test, lambda _: norms.distance(state.estimator.held, grads), number(0))
    switches = gap > n ** (-1 / 2)
    first_phase_end = jnp.where(switches, n + (count + 1) // 2 + 1, state.first_phase_end)

    # Equations 3 to 5 give each stage's β and η.
    closes = at(Stage.STORM_CLOSE) & state.estimator.can_close(is_finite, same_sample)
    restarts = at(Stage.DIRECT, Stage.SWITCH, Stage.STORM_START) & is_finite
    beta = jnp.select(
        [restarts, at(Stage.MOMENTUM) & is_finite, closes],
        [number(1), number(n ** (-1 / 2)), number(n ** (-2 / 3))],
    )
    eta = jnp.select(
        [is_test & ~switches, at(Stage.SWITCH, Stage.MOMENTUM) & is_finite, at(Stage.STORM_OPEN)],
        [number(n ** (-1 / 2)), number(n ** (-3 / 4)), number(n ** (-2 / 3))],
    )
    holds = at(Stage.DIRECT, Stage.STORM_OPEN) & is_finite
    share = jnp.where(holds, 1, state.validation.share(at(Stage.VALIDATE) & is_finite))
    estimator = in_place(beta > 0, lambda x: x.observe(usable(), beta, closes), state.estimator)
    estimator = estimator._replace(is_holding=jnp.array(False))
    estimator = in_place(share > 0, lambda x: x.hold(usable(), share), estimator)
    length = number(step_scale) * eta

    def stepped(_: Tree) -> Tree:
        return jax.tree.map(jnp.add, here(), rules.normalized_step(estimator.value, length))

    point, estimator = settled((query.point, estimator))
    point = in_place(eta == 0, lambda _: here(), in_place(eta > 0, stepped, point))

    # X_G weights the first phase's iterates by their steps, and X_V is uniform over the second's.
    first = state.first.draw(count < first_phase_end, eta, count)
    second = state.second.draw(at(Stage.STORM_START, Stage.STORM_CLOSE), 1, count)

    left = first_phase_end + jnp.minimum(2 * n - 1, budget - 2 * b - first_phase_end) - (count + 1)
    validation = state.validation.after(at(Stage.VALIDATE), is_finite)
    stage = first_match(
        (at(Stage.DONE) | (left <= -2 * b), Stage.DONE),
        (left <= 0, Stage.VALIDATE),
        (at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
        (count + 1 == first_phase_end, Stage.STORM_START),
        (count + 1 > first_phase_end, Stage.STORM_OPEN),
        (at(Stage.DIRECT), Stage.TEST),
        (at(Stage.TEST) & ~switches, Stage.DIRECT),
        (at(Stage.TEST), Stage.SWITCH),
        otherwise=Stage.MOMENTUM,
    )

    # Validation asks for X_G, b gradients later for X_V, and at last for the better of the two.
    visits = [(left == -i * b) & ~state.is_done for i in range(3)]

    def choose(old: tuple[Any, ...]) -> tuple[Any, ...]:
        point, first, second, path_end, scores = old
        first, second = first.take(here(), count), second.take(here(), count)
        scores = jnp.where(jnp.stack(visits[1:]), validation.score(estimator.held), scores)
        wants_second = visits[1] | (visits[2] & (scores[1] < scores[0]))
        candidate = trees.where(wants_second, second.point, first.point)
        point = trees.where(visits[0] | visits[1] | visits[2], candidate, point)
        return point, first, second, trees.where(visits[0], here(), path_end), scores

    hops = visits[0] | visits[1] | visits[2]
    point, first, second, path_end, scores = in_place(
        hops | first.wants(count) | second.wants(count),
        choose,
        (point, first, second, state.path_end, state.norms),
    )
    updates, query = query.ask(point, grads, params)
    counters = state.samples.advance(is_in(stage, Stage.STORM_CLOSE)), state.drops.after(is_finite)
    samples, drops = trees.where(state.is_done, (state.samples, state.drops), counters)
    updates = trees.zero_unless(~state.is_done, updates)
    return drops.or_nan(updates), state._replace(
        stage=stage,
        samples=samples,
        drops=drops,
        query=query,
        estimator=estimator,
        first=first,
        second=second,
        path_end=path_end,
        validation=validation.cleared(hops),
        norms=scores,
        first_phase_end=first_phase_end,
        step_length=jnp.where(length > 0, length, state.step_length),
    )


def _resumed(state: Algorithm1State, n: int, b: int, budget: int) -> Algorithm1State:
    """A run that ended sooner than this budget allows had a smaller one. It runs STORM again."""
    count = state.samples.gradients
    resumes = state.is_done & (count < min(3 * n + 1 + 2 * b, budget - 2 * b))
    return state._replace(
        stage=jnp.where(resumes, int(Stage.STORM_START), state.stage),
        first_phase_end=jnp.where(resumes, count, state.first_phase_end),
        second=state.second.reopened(resumes),
    )
