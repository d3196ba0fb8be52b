"""What the states of earlier formats become."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.averaging.average import Average
from ctagd_optax.averaging.averaged import AveragedState
from ctagd_optax.averaging.window import Window
from ctagd_optax.common import norms, states, trees
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton.centroid_step import RegressionState, Settings
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.factor import Factor
from ctagd_optax.epoch_newton.fit_quality import GradientSizes, confidence
from ctagd_optax.epoch_newton.paper_step import PaperState
from ctagd_optax.upgrade import eigentune_format_3
from ctagd_optax.upgrade.eigentune_format_3 import is_eigentune
from ctagd_optax.upgrade.records import has_old_layout
from ctagd_optax.variance_reduction.algorithm_1 import Algorithm1State
from ctagd_optax.variance_reduction.algorithm_2 import Algorithm2State, Path
from ctagd_optax.variance_reduction.blocks import AdaGradState, MomentumState, StormState
from ctagd_optax.variance_reduction.candidates import Validation
from ctagd_optax.variance_reduction.practical import SLOWING, TuningFreeState
from ctagd_optax.variance_reduction.samples import SampleStream
from ctagd_optax.variance_reduction.stages import Stage, is_in


def upgraded(target: Tree, restored: Tree) -> Tree:
    def convert(fresh: Any, old: Any) -> Any:
        if is_eigentune(fresh):
            return eigentune_format_3.upgraded(fresh, old)
        if not has_old_layout(fresh) or type(old) is type(fresh):
            return old
        inner = {}
        if "base" in fresh._fields:
            inner, old = {"base": upgraded(fresh.base, old.base)}, old._replace(base=None)
        elif "direction" in fresh._fields:
            inner = {"direction": fresh.direction}
        fresh = fresh._replace(**dict.fromkeys(inner))
        old = jax.tree.map(jnp.asarray, states.unwrapped(old))
        new = states.per_lane(old, lambda old: _CONVERSIONS[type(fresh)](old, fresh))(old)
        # NNX wraps the leaves, so they take the fresh state's containers. Copies can be donated.
        leaves = [jnp.copy(leaf) for leaf in jax.tree.leaves(new)]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)._replace(**inner)

    return jax.tree.map(
        convert, target, restored, is_leaf=lambda node: has_old_layout(node) or is_eigentune(node)
    )


def _is_format_3(old: Any) -> bool:
    return "drops" in old._fields


def _drops(old: Any) -> Drops:
    return Drops(old.dropped, jnp.zeros_like(old.dropped))


def _samples(old: Any) -> tuple[SampleStream, Drops]:
    return SampleStream(*old.samples[:4]), old.drops if _is_format_3(old) else _drops(old.samples)


def _clock(old: Any) -> tuple[Clock, Drops]:
    return Clock(*old.clock[:3]), old.drops if _is_format_3(old) else _drops(old.clock)


def _average(old: Any) -> Average:
    """Its usual lead was not kept. The present one stands in."""
    lead = (old.lag * norms.distance(old.asked, old.previous)) ** 2
    return old._replace(window=Window._make([*old.window, trees.saturate(lead)]))


def _paper_ctagd(old: Any, _: PaperState) -> PaperState:
    rest = {name: getattr(old, name) for name in PaperState._fields[2:-1]}
    return PaperState(*_clock(old), **rest)


def _ctagd(old: Any) -> RegressionState:
    """`params` was the answer, and starts the average. The old Ĥ stands until the next gradient."""
    new = RegressionState.start(old.sums.curvature, None, Settings())
    variance = jax.tree.map(jnp.sign, old.sums.weight)
    clock, drops = _clock(old)
    return new._replace(
        clock=clock,
        drops=drops,
        regression=new.regression._replace(covariance=old.sums.curvature, variance=variance),
        newton_norm=old.newton_norm,
        factor=Factor(old.gamma, jnp.ones_like(old.multiplier), old.multiplier),
    )


def _centroid(old: Any) -> RegressionState:
    """Before format 3, the open epoch's Newton point was the answer. It starts the average."""
    if _is_format_3(old):
        return RegressionState(**old._asdict() | {"average": _average(old.average)}, factor=None)
    fit, sizes = old.regression, getattr(old, "sizes", None)
    if sizes is None:  # Format 1 saved no gradient norms. As noisy ones, they keep its answer.
        size = 4 * norms.norm(fit.gradient).value
        sizes = old.clock.step_in_epoch, size, size
    sizes = GradientSizes(*sizes)
    share = confidence(fit, sizes)[0]
    rate, curvature = share * old.newton_rate, fit.trusted(fit.slopes(), old.trust_radius)

    def newton_point(mean: jax.Array, gradient: jax.Array, curvature: jax.Array) -> jax.Array:
        step = trees.like(rate, mean) * gradient / curvature
        return mean - jnp.where((curvature > 0) & (rate > 0), step, 0)

    average = Average.start(fit.centroid)
    average = average._replace(
        previous=jax.tree.map(newton_point, fit.centroid, fit.gradient, curvature),
        lag=trees.like(share > 0, share),
        window=average.window._replace(age=trees.like(sizes.samples * (share > 0), share)),
    )
    scalars = jnp.zeros_like(share), old.newton_norm, old.trust_radius
    return RegressionState(*_clock(old), average, fit, sizes, *scalars, factor=None, base=None)


def _algorithm_1(old: Any, _: Algorithm1State) -> Algorithm1State:
    estimator, tournament = old.estimator, old.tournament
    held = trees.where(is_in(old.stage, Stage.VALIDATE), estimator.value, estimator.held)
    return Algorithm1State(
        old.stage,
        *_samples(old),
        query=old.query,
        estimator=estimator._replace(held=held),
        first=old.first,
        second=old.second,
        path_end=old.average,
        validation=Validation(*tournament[1:4]),
        norms=tournament.norms,
        first_phase_end=old.first_phase_end,
        step_length=jnp.zeros_like(old.noise),
    )


def _algorithm_2(old: Any, _: Algorithm2State) -> Algorithm2State:
    reports, zero = old.reports, jnp.zeros_like(old.storm.noise)

    def path(old: Any, frozen: Any) -> Path:
        validation = Validation(frozen.finite, frozen.finite, zero)
        return Path(
            old.point,
            old.rounds,
            old.reservoir,
            frozen.point,
            frozen.kept_at,
            frozen.mean,
            validation,
        )

    return Algorithm2State(
        old.stage,
        reports.candidate,
        *_samples(old),
        query=old.query,
        estimator=old.storm.estimator,
        scale=old.adagrad.scale,
        storm=path(old.storm, reports.storm),
        adagrad=path(old.adagrad, reports.adagrad),
        report=reports.report.point,
        winner=reports.report.winner,
        winner_at=reports.report.winner_at,
        norms=reports.report.norms,
        step_length=zero,
    )


def _tuning_free(old: Any, fresh: TuningFreeState) -> TuningFreeState:
    """The old answer starts the average. The path goes on from `params`, with a new momentum."""
    (samples, drops), new = _samples(old), TuningFreeState.start(old.query.point, 0, None, None)
    age, distance = trees.like(samples.gradients, new.rate), new.distance.values
    if _is_format_3(old):
        rate = old.pace.distance * jnp.exp(old.pace.log_damping) / 2
        distance = jnp.maximum(distance, rate * jnp.sqrt(1 + age / SLOWING))
        has_answer, answer, age = old.choice.is_feasible, old.average, old.window.age
    elif fresh.budget is None:
        has_answer, answer = samples.gradients > 0, old.reports.report.point
    else:
        has_answer, answer = old.has_average, old.average
    lead = norms.distance(answer, old.query.point) ** 2
    return new._replace(
        turn=new.turn._replace(
            stage=jnp.where(is_in(old.stage, Stage.DONE), old.stage, new.turn.stage)
        ),
        budget=None if fresh.budget is None else trees.new_count(),
        samples=samples._replace(
            number=samples.number + samples.is_repeat, is_repeat=jnp.array(False)
        ),
        drops=drops,
        distance=new.distance._replace(values=distance),
        average=new.average._replace(
            previous=answer,
            asked=old.query.point,
            lag=trees.like(has_answer, age),
            window=new.average.window._replace(age=age, mean_lead=trees.saturate(lead)),
        ),
        mean_squares=None if fresh.mean_squares is None else new.mean_squares,
    )


_CONVERSIONS: dict[type, Callable[[Any, Any], Any]] = {
    AveragedState: lambda old, _: AveragedState(old.drops, _average(old.average), None),
    PaperState: _paper_ctagd,
    RegressionState: lambda old, fresh: _ctagd(old) if fresh.factor else _centroid(old),
    MomentumState: lambda old, _: MomentumState(old.gradients, _drops(old), old.estimate),
    StormState: lambda old, _: StormState(*_samples(old), old.estimator),
    AdaGradState: lambda old, _: AdaGradState(old.gradients, _drops(old), old.scale),
    Algorithm1State: _algorithm_1,
    Algorithm2State: _algorithm_2,
    TuningFreeState: _tuning_free,
}
