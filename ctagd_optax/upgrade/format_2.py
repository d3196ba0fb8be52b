"""The states of formats 1 and 2, and what each becomes."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.averaging.average import Average
from ctagd_optax.common import norms, states, trees
from ctagd_optax.common.checks import INT32_MAX
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton.centroid_step import CentroidState
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.ctagd_step import CtagdState
from ctagd_optax.epoch_newton.fit_quality import GradientSizes, confidence
from ctagd_optax.epoch_newton.quantile import Quantile
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.secants import SecantSums
from ctagd_optax.upgrade.blanks import blank
from ctagd_optax.variance_reduction.algorithm_1 import Algorithm1State
from ctagd_optax.variance_reduction.algorithm_2 import Algorithm2State, Path
from ctagd_optax.variance_reduction.blocks import AdaGradState, MomentumState, StormState
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.practical import PracticalState
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import SampleStream
from ctagd_optax.variance_reduction.stages import Stage, is_in

# The records of formats 1 and 2, under the names that a pickle knows them by. A field is a tree
# like the params, the base's state, a record, or an array: `per_leaf` and `scores` are vectors.
_RECORDS = {
    "epoch_newton.clock.EpochClock": "updates:int step_in_epoch:int epoch:int dropped:int",
    "epoch_newton.safeguards.Safeguards": (
        "slope:real slope_error:real travel:per_leaf last_step:per_leaf"
    ),
    "epoch_newton.verdict.GradientSizes": "samples:int overall:real recent:real",
    "epoch_newton.ctagd_step.CurvatureTunedState": (
        "clock:EpochClock sums:SecantSums safeguards:Safeguards gamma:Quantile multiplier:real "
        "newton_norm:real min_curvature:real max_curvature:real base:base"
    ),
    "epoch_newton.centroid_step.CentroidNewtonState": (
        "clock:EpochClock regression:Regression newton_norm:real newton_rate:real "
        "trust_radius:real base:base sizes:GradientSizes anchor:tree leap_is_due:bool"
    ),
    "CentroidFormat1": (
        "clock:EpochClock regression:Regression newton_norm:real newton_rate:real "
        "trust_radius:real base:base"
    ),
    "variance_reduction.samples.Samples": (
        "key:key number:int is_repeat:bool gradients:int dropped:int"
    ),
    "variance_reduction.blocks.NormalizedMomentumState": "gradients:int dropped:int estimate:tree",
    "variance_reduction.blocks.NormalizedStormState": "samples:Samples estimator:Estimator",
    "variance_reduction.blocks.AdaGradNormState": "gradients:int dropped:int scale:AdaGradScale",
    "variance_reduction.tournament.Tournament": (
        "candidate:int taken:int finite:int root_mean_square:real norms:scores leader:int bar:real"
    ),
    "variance_reduction.adaptive_step.AdaptiveState": (
        "stage:int samples:Samples query:Query estimator:Estimator first:Reservoir "
        "second:Reservoir average:tree has_average:bool tournament:Tournament winner_at:int "
        "first_phase_end:int noise:real storm_noise:real storm_failed:bool"
    ),
    "variance_reduction.two_paths.StormPath": (
        "point:tree estimator:Estimator reservoir:Reservoir rounds:int noise:real"
    ),
    "variance_reduction.two_paths.AdaGradPath": (
        "point:tree scale:AdaGradScale reservoir:Reservoir rounds:int"
    ),
    "variance_reduction.report.Report": "point:tree winner:int winner_at:int norms:scores",
    "variance_reduction.doubling_reports.Frozen": "point:tree kept_at:int mean:tree finite:int",
    "variance_reduction.doubling_reports.DoublingReports": (
        "report:Report storm:Frozen adagrad:Frozen candidate:int"
    ),
    "variance_reduction.frequent_reports.FrequentReports": (
        "report:Report adagrad_average:tree storm_average:tree mean:tree leader:tree "
        "tournament:Tournament reported_at:int paused_at:int"
    ),
    "variance_reduction.anytime.AnytimeState": (
        "stage:int samples:Samples query:Query storm:StormPath adagrad:AdaGradPath reports:reports"
    ),
}
_MOVED = ("epoch_newton.centroid.CentroidNewtonState",)  # Where format 1 had it.
_UNCHANGED: dict[Any, str] = {
    SecantSums: "tree tree tree tree tree real bool",
    Quantile: "real real real",
    Regression: "tree tree tree tree real",
    Query: "tree real real",
    Estimator: "tree tree bool",
    Reservoir: "tree int float32 key",
    AdaGradScale: "real real",
}
_LAYOUTS = ("CentroidNewtonState", "CentroidFormat1")  # Formats 2 and 1 differ only in this record.


def _record(name: str, layout: str) -> tuple[Any, list[str]]:
    fields, kinds = zip(*(field.split(":") for field in layout.split()), strict=True)
    defaults = [None] * len(fields)  # A pickle of format 1 has fewer.
    return collections.namedtuple(name, fields, defaults=defaults), list(kinds)


_OLD = {name.split(".")[-1]: _record(name.split(".")[-1], x) for name, x in _RECORDS.items()}
_OLD |= {record.__name__: (record, kinds.split()) for record, kinds in _UNCHANGED.items()}
PICKLED = {path: _OLD[path.split(".")[-1]][0] for path in (*_RECORDS, *_MOVED) if "." in path}


def templates(target: Tree) -> Iterator[Tree]:
    return (_template(target, layout) for layout in _LAYOUTS)


def _has_old_layout(node: Any) -> bool:
    return type(node) in _CONVERSIONS


def _template(target: Tree, centroid: str) -> Tree:
    """A copy of `target`, in the layout whose record for centroid Newton is this."""

    def convert(fresh: Any) -> Any:
        if not _has_old_layout(fresh):
            return fresh
        name, scores = {
            CtagdState: ("CurvatureTunedState", 0),
            CentroidState: (centroid, 0),
            MomentumState: ("NormalizedMomentumState", 0),
            StormState: ("NormalizedStormState", 0),
            AdaGradState: ("AdaGradNormState", 0),
            Algorithm1State: ("AdaptiveState", 2),
            Algorithm2State: ("AnytimeState", 2),
        }.get(type(fresh)) or (
            ("AnytimeState", 4) if fresh.budget is None else ("AdaptiveState", 3)
        )
        return _blank(name, fresh, scores, centroid)

    return jax.tree.map(convert, target, is_leaf=_has_old_layout)


def _blank(kind: str, fresh: Any, scores: int, centroid: str) -> Any:
    """A field of this kind, with the containers, stacked axes and shardings of `fresh`."""
    if kind == "base":
        return _template(fresh.base, centroid)
    if kind == "reports":
        kind = "DoublingReports" if scores == 2 else "FrequentReports"
    if kind in _OLD:
        record, kinds = _OLD[kind]
        return record(*(_blank(each, fresh, scores, centroid) for each in kinds))
    buffer = _buffer(fresh)
    if kind == "tree":
        return jax.tree.map(lambda leaf: leaf, buffer)
    length = {"key": 2, "scores": scores, "per_leaf": max(len(jax.tree.leaves(buffer)), 1)}
    dtypes = {"int": jnp.int32, "bool": bool, "key": jnp.uint32, "float32": jnp.float32}
    shape = (length[kind],) if kind in length else ()
    return blank(fresh.drops.total, shape, dtypes.get(kind, trees.wide_dtype(buffer)))


def _buffer(fresh: Any) -> Tree:
    blocks: dict[type, Callable[[], Tree]] = {
        MomentumState: lambda: fresh.estimate,
        StormState: lambda: fresh.estimator.value,
        AdaGradState: lambda: fresh.scale.value,
    }
    return blocks.get(type(fresh), lambda: fresh.buffer)()


def upgraded(target: Tree, restored: Tree) -> Tree:
    def convert(fresh: Any, old: Any) -> Any:
        if not _has_old_layout(fresh):
            return old
        has_base = "base" in fresh._fields
        base = {"base": upgraded(fresh.base, old.base)} if has_base else {}
        if type(old) is type(fresh):
            return old._replace(**base)
        if has_base:
            fresh, old = fresh._replace(base=None), old._replace(base=None)
        old = jax.tree.map(jnp.asarray, states.unwrapped(old))
        new = states.per_lane(old, lambda old: _CONVERSIONS[type(fresh)](old, fresh))(old)
        # NNX wraps the leaves, so they take the fresh state's containers. Copies can be donated.
        leaves = [jnp.copy(leaf) for leaf in jax.tree.leaves(new)]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)._replace(**base)

    return jax.tree.map(convert, target, restored, is_leaf=_has_old_layout)


def _drops(old: Any) -> Drops:
    return Drops(old.dropped, jnp.zeros_like(old.dropped))


def _samples(old: Any) -> tuple[SampleStream, Drops]:
    return SampleStream(*old.samples[:4]), _drops(old.samples)


def _ctagd(old: Any, fresh: CtagdState) -> CtagdState:
    variant = type(fresh.variant)(*old.safeguards[: len(fresh.variant)])
    return CtagdState(Clock(*old.clock[:3]), _drops(old.clock), old.sums, variant, *old[3:])


def _centroid(old: Any, _: CentroidState) -> CentroidState:
    """The open epoch's Newton point, where it was the answer, starts the average."""
    fit, sizes = old.regression, getattr(old, "sizes", None)
    if sizes is None:  # Format 1 saved no gradient norms. As noisy ones, they keep its answer.
        size = 4 * norms.norm(fit.gradient).value
        sizes = old.clock.step_in_epoch, size, size
    sizes = GradientSizes(*sizes)
    share = confidence(fit, sizes)[0]
    newton = fit.newton_step(share * old.newton_rate, old.trust_radius)
    average = Average.start(fit.centroid)
    average = average._replace(
        previous=jax.tree.map(jnp.add, fit.centroid, newton),
        lag=trees.like(share > 0, share),
        window=average.window._replace(age=trees.like(sizes.samples * (share > 0), share)),
    )
    clock, drops = Clock(*old.clock[:3]), _drops(old.clock)
    scalars = jnp.zeros_like(share), old.newton_norm, old.trust_radius
    return CentroidState(clock, drops, average, fit, sizes, *scalars, base=None)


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


def _practical(old: Any, fresh: PracticalState) -> PracticalState:
    """The old answer starts the average. The path goes on from `params`, and finds its scale."""
    samples, drops = _samples(old)
    has_begun = samples.gradients > 0
    if fresh.budget is None:
        has_answer, answer = has_begun, old.reports.report.point
    else:
        has_answer, answer = old.has_average, old.average
    new = PracticalState.start(answer, samples.key, None)
    return new._replace(
        stage=jnp.where(is_in(old.stage, Stage.DONE), old.stage, int(Stage.ADAGRAD)),
        phase=new.phase._replace(path_end=trees.new_count(INT32_MAX)),  # So it is planned anew.
        budget=None if fresh.budget is None else trees.new_count(),
        samples=samples._replace(
            number=samples.number + samples.is_repeat, is_repeat=jnp.array(False)
        ),
        drops=drops,
        query=old.query,
        average=trees.where(has_answer, answer, old.query.point),
        window=new.window._replace(age=trees.like(samples.gradients, new.leash)),
        choice=new.choice._replace(is_feasible=has_answer),
    )


_CONVERSIONS: dict[type, Callable[[Any, Any], Any]] = {
    CtagdState: _ctagd,
    CentroidState: _centroid,
    MomentumState: lambda old, _: MomentumState(old.gradients, _drops(old), old.estimate),
    StormState: lambda old, _: StormState(*_samples(old), old.estimator),
    AdaGradState: lambda old, _: AdaGradState(old.gradients, _drops(old), old.scale),
    Algorithm1State: _algorithm_1,
    Algorithm2State: _algorithm_2,
    PracticalState: _practical,
}
