"""The layouts of earlier formats, but for eigentune's."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.averaging.average import Average
from ctagd_optax.averaging.averaged import AveragedState
from ctagd_optax.averaging.damping import Damping
from ctagd_optax.common import trees
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton.centroid_step import RegressionState
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.paper_step import PaperState
from ctagd_optax.epoch_newton.quantile import Quantile
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.secants import SecantSums
from ctagd_optax.upgrade.blanks import blank
from ctagd_optax.variance_reduction.algorithm_1 import Algorithm1State
from ctagd_optax.variance_reduction.algorithm_2 import Algorithm2State
from ctagd_optax.variance_reduction.blocks import AdaGradState, MomentumState, StormState
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.practical import TuningFreeState
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import SampleStream

# The old records, under the names that a pickle knows them by. A field is a tree
# like the params, the base's state, a record, or an array: `per_leaf` and `scores` are vectors.
_RECORDS = {
    # Format 3.
    "averaging.window.Window": "age:real trend:real recent_step:real mean_step:real",
    "averaging.averaged.AveragedState": "drops:Drops average:Average base:base",
    "epoch_newton.safeguards.Published": "",
    "epoch_newton.safeguards.Guarded": "slope:real slope_error:real",
    "epoch_newton.ctagd_step.CtagdState": (
        "clock:Clock drops:Drops sums:SecantSums variant:variant gamma:Quantile multiplier:real "
        "newton_norm:real min_curvature:real max_curvature:real base:base end_of_epoch:none"
    ),
    "epoch_newton.centroid_step.CentroidState": (
        "clock:Clock drops:Drops average:Average regression:Regression sizes:GradientSizes "
        "mean_step:real newton_norm:real trust_radius:real base:base end_of_epoch:none"
    ),
    "variance_reduction.phases.Phase": "is_storm:bool path_end:int samples:int",
    "variance_reduction.metric.Metric": "seen:real size:real shares:tree",
    "variance_reduction.pace.Pace": "distance:real evidence:real log_damping:real stride:real",
    "variance_reduction.storm_check.StormCheck": (
        "baseline:real pairs:real residual:real correction:real"
    ),
    "variance_reduction.choice.Choice": (
        "origin:tree parked:tree norms:scores bar:real winner:int winner_at:int is_feasible:bool"
    ),
    "variance_reduction.practical.PracticalState": (
        "stage:int budget:budget phase:Phase samples:SampleStream drops:Drops query:Query "
        "estimator:Estimator metric:Metric pace:Pace is_noisy:bool storm:StormCheck average:tree "
        "window:Window leash:real reservoir:Reservoir validation:Validation choice:Choice "
        "step_length:real same_sample:none"
    ),
    # Formats 1 and 2.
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
    Clock: "int int int",
    Drops: "int int",
    Average: "tree tree real Window Damping",
    Damping: "real real real",
    SampleStream: "key int bool int",
    Validation: "int int real",
}


def _record(name: str, layout: str) -> tuple[Any, list[str]]:
    kinds = dict(field.split(":") for field in layout.split())
    defaults = [None] * len(kinds)  # A pickle of format 1 has fewer.
    return collections.namedtuple(name, kinds, defaults=defaults), list(kinds.values())


_OLD = {name.split(".")[-1]: _record(name.split(".")[-1], x) for name, x in _RECORDS.items()}
_OLD |= {record.__name__: (record, kinds.split()) for record, kinds in _UNCHANGED.items()}
PICKLED = {path: _OLD[path.split(".")[-1]][0] for path in (*_RECORDS, *_MOVED) if "." in path}


def templates(target: Tree) -> Iterator[Tree]:
    """The newest format first."""
    return (_template(target, number) for number in (3, 2, 1))


def has_old_layout(node: Any) -> bool:
    return isinstance(
        node, AveragedState | PaperState | RegressionState | TuningFreeState | _SINCE_FORMAT_3
    )


_SINCE_FORMAT_3 = MomentumState | StormState | AdaGradState | Algorithm1State | Algorithm2State


def _template(target: Tree, number: int) -> Tree:
    def convert(fresh: Any) -> Any:
        if not has_old_layout(fresh) or (number == 3 and isinstance(fresh, _SINCE_FORMAT_3)):
            return fresh
        name, scores = _old_record(fresh, number)
        return _blank(name, fresh, scores, number)

    return jax.tree.map(convert, target, is_leaf=has_old_layout)


def _old_record(fresh: Any, number: int) -> tuple[str, int]:
    """Its name, and the candidates that it scored."""
    if isinstance(fresh, RegressionState) and not fresh.factor:
        return {3: "CentroidState", 2: "CentroidNewtonState", 1: "CentroidFormat1"}[number], 0
    if isinstance(fresh, RegressionState | PaperState):
        return "CtagdState" if number == 3 else "CurvatureTunedState", 0
    if isinstance(fresh, TuningFreeState):
        older = ("AnytimeState", 4) if fresh.budget is None else ("AdaptiveState", 3)
        return ("PracticalState", 2) if number == 3 else older
    return {
        AveragedState: ("AveragedState", 0),
        MomentumState: ("NormalizedMomentumState", 0),
        StormState: ("NormalizedStormState", 0),
        AdaGradState: ("AdaGradNormState", 0),
        Algorithm1State: ("AdaptiveState", 2),
        Algorithm2State: ("AnytimeState", 2),
    }[type(fresh)]


def _blank(kind: str, fresh: Any, scores: int, number: int) -> Any:
    """A field of this kind, with the containers, stacked axes and shardings of `fresh`."""
    if kind == "base":
        return _template(fresh.base, number)
    if kind == "none" or (kind == "budget" and fresh.budget is None):
        return None
    kind = {
        "budget": "int",
        "reports": "DoublingReports" if scores == 2 else "FrequentReports",
        "variant": "Published" if isinstance(fresh, PaperState) else "Guarded",
    }.get(kind, kind)
    if kind in _OLD:
        record, kinds = _OLD[kind]
        return record(*(_blank(each, fresh, scores, number) for each in kinds))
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
