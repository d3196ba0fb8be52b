"""Algorithm 2 as published: STORM and AdaGrad-Norm side by side, and a report at each doubling."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import rules
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.query import Query, for_params
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import Key, SampleStream
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in, published_progress


class Path(NamedTuple):
    point: Tree  # x^V or x^A.
    rounds: jax.Array
    reservoir: Reservoir  # R_V or R_A.
    frozen: Tree  # V_n or A_n,
    frozen_at: jax.Array
    mean: Tree  # and the mean of its validation gradients.
    validation: Validation

    @classmethod
    def start(cls, params: Tree, key: Key, stream: int) -> "Path":
        return cls(
            point=trees.new_buffer(params),
            rounds=trees.new_count(),
            reservoir=Reservoir.start(params, key, stream),
            frozen=trees.new_buffer(params),
            frozen_at=trees.new_count(),
            mean=trees.new_buffer(params),
            validation=Validation.start(params),
        )

    def validate(self, usable: Tree, is_finite: jax.Array) -> "Path":
        mean = trees.blend(self.mean, usable, self.validation.share(is_finite))
        return self._replace(mean=mean, validation=self.validation.after(True, is_finite))

    def freeze(self, flag: jax.Array) -> "Path":
        return self._replace(
            frozen=trees.where(flag, self.reservoir.point, self.frozen),
            frozen_at=jnp.where(flag, self.reservoir.kept_at, self.frozen_at),
            validation=self.validation.cleared(flag),
        )


class Algorithm2State(NamedTuple):
    """State of `anytime_vr(variant="paper")`."""

    stage: jax.Array
    candidate: jax.Array  # Whose validation gradient is next: 0 for V_n, 1 for A_n.
    samples: SampleStream
    drops: Drops
    query: Query
    estimator: Estimator
    scale: AdaGradScale
    storm: Path
    adagrad: Path
    report: Tree  # Z.
    winner: jax.Array  # −1 until the first report.
    winner_at: jax.Array  # The update at which the winner was part of its path.
    norms: jax.Array
    step_length: jax.Array
    same_sample: Any = None

    @classmethod
    def start(cls, params: Tree, key: Key) -> "Algorithm2State":
        dtype = trees.wide_dtype(params)
        return cls(
            stage=trees.new_count(int(Stage.STORM_START)),
            candidate=trees.new_count(),
            samples=SampleStream.start(key),
            drops=Drops.start(),
            query=Query.start(params),
            estimator=Estimator.start(params),
            scale=AdaGradScale.start(params),
            storm=Path.start(params, key, stream=1),
            adagrad=Path.start(params, key, stream=2),
            report=trees.new_buffer(params),
            winner=trees.new_count(-1),
            winner_at=trees.new_count(),
            norms=jnp.zeros(2, dtype),
            step_length=jnp.zeros((), dtype),
        )

    @property
    def buffer(self) -> Tree:
        return self.query.point

    def answer(self, params: Tree) -> Tree:
        return self.drops.or_nan(
            trees.where(self.samples.gradients > 0, for_params(self.report, params), params)
        )

    def diagnostics(self) -> dict[str, jax.Array]:
        age = self.samples.gradients - self.winner_at
        return published_progress(self) | {"winner": self.winner, "winner_age": age}


@jax.jit
def step(
    state: Algorithm2State, grads: Tree, params: Tree, step_scale: ArrayLike, same_sample: ArrayLike
) -> tuple[Tree, Algorithm2State]:
    at, count = functools.partial(is_in, state.stage), state.samples.gradients
    query, grad_norm = state.query.arrive(params, grads, count > 0)
    is_finite = grad_norm.is_finite
    # Each buffer is touched only at the stages that use it. A branch would store these two trees.
    here = functools.partial(query.here, params)
    usable = functools.partial(rules.usable, grads, is_finite)
    storm, adagrad = state.storm, state.adagrad

    # STORM, with η_t = β_t = t^(−2/3). R_V weights x^V_t by η_t.
    arrives, opens = at(Stage.STORM_START, Stage.STORM_CLOSE), at(Stage.STORM_OPEN)
    rounds = trees.count_if(arrives, storm.rounds)
    eta = like(rounds, state.step_length) ** (-2 / 3)
    storm_length = like(step_scale, eta) * eta
    closes = at(Stage.STORM_CLOSE) & state.estimator.can_close(is_finite, same_sample)
    beta = jnp.where(closes | at(Stage.STORM_START), eta, 0)

    def open_pair(old: tuple[Estimator, Tree]) -> tuple[Estimator, Tree]:
        onward = rules.normalized_step(old[0].value, storm_length)
        return old[0].hold(usable(), is_finite), jax.tree.map(jnp.add, here(), onward)

    def arrive(old: tuple[Estimator, Tree]) -> tuple[Estimator, Tree]:
        return old[0].observe(usable(), beta, closes), here()

    estimator, reached = in_place(arrives, arrive, (state.estimator, storm.point))
    storm = storm._replace(
        point=reached, rounds=rounds, reservoir=storm.reservoir.draw(arrives, eta, count)
    )

    # AdaGrad-Norm, from the same first point. R_A is uniform.
    descends = at(Stage.ADAGRAD)
    scale = trees.where(descends, state.scale.grow(grad_norm), state.scale)
    length = jnp.where(descends, scale.length(grad_norm, step_scale), 0)

    def descend(_: Tree) -> Tree:
        return jax.tree.map(jnp.add, here(), rules.normalized_step(usable(), length, grad_norm))

    adagrad = adagrad._replace(
        point=in_place(descends | (count == 0), descend, adagrad.point),
        rounds=trees.count_if(descends, adagrad.rounds),
        reservoir=adagrad.reservoir.draw(descends, 1, count),
    )

    # Every round but the first ends with one gradient at V_n and one at A_n.
    validates, t = at(Stage.VALIDATE), adagrad.rounds
    storm, adagrad = (
        in_place(
            validates & (state.candidate == i), lambda x: x.validate(usable(), is_finite), path
        )
        for i, path in enumerate((storm, adagrad))
    )
    ends_round = (validates & (state.candidate == 1)) | (descends & (t == 1))
    is_doubling = ends_round & (t & (t - 1) == 0)

    state = in_place(
        is_doubling | storm.reservoir.wants(count) | adagrad.reservoir.wants(count),
        lambda old: _keep_and_report(old, here(), is_doubling),
        state._replace(storm=storm, adagrad=adagrad, estimator=estimator),
    )
    stage = first_match(
        (ends_round, Stage.STORM_OPEN),
        (at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
        (arrives, Stage.ADAGRAD),
        otherwise=Stage.VALIDATE,
    )
    candidate = jnp.where(validates, 1 - state.candidate, state.candidate)
    estimator, point = in_place(
        opens, open_pair, (estimator._replace(is_holding=jnp.array(False)), query.point)
    )
    frozen = trees.where(candidate == 0, state.storm.frozen, state.adagrad.frozen)
    point = trees.where(opens, point, trees.where(ends_round, state.storm.point, frozen))
    point = trees.where(arrives, state.adagrad.point, point)

    updates, query = query.ask(point, grads, params)
    drops = state.drops.after(is_finite)
    return drops.or_nan(updates), state._replace(
        stage=stage,
        candidate=candidate,
        samples=state.samples.advance(at(Stage.STORM_OPEN)),
        drops=drops,
        query=query,
        estimator=estimator,
        scale=scale,
        step_length=jnp.select(
            [descends, at(Stage.STORM_OPEN)], [length, storm_length], state.step_length
        ),
    )


def _keep_and_report(state: Algorithm2State, here: Tree, is_doubling: jax.Array) -> Algorithm2State:
    """At a doubling, Z becomes the frozen point with the smaller mean, and new ones are frozen."""
    count, reports = state.samples.gradients, is_doubling & (state.adagrad.rounds > 1)
    storm, adagrad = (
        path._replace(reservoir=path.reservoir.take(here, count))
        for path in (state.storm, state.adagrad)
    )
    scores = jnp.stack([path.validation.score(path.mean) for path in (storm, adagrad)])
    winner = scores[0] > scores[1]
    best = trees.where(winner, (adagrad.frozen, adagrad.frozen_at), (storm.frozen, storm.frozen_at))
    standing = trees.where(count == 0, here, state.report), state.winner_at
    report, winner_at = trees.where(reports, best, standing)
    return state._replace(
        storm=storm.freeze(is_doubling),
        adagrad=adagrad.freeze(is_doubling),
        report=report,
        winner=jnp.where(reports, winner.astype(jnp.int32), state.winner),
        winner_at=winner_at,
        norms=jnp.where(reports, scores, state.norms),
    )
