"""Algorithm 2's reports as published: validation in every round, and a report at each doubling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.candidates import Reservoir
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.report import Report
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in
from ctagd_optax.variance_reduction.tournament import choose, validation_norm
from ctagd_optax.variance_reduction.two_paths import AdaGradPath, StormPath, Visit


class Frozen(NamedTuple):
    """V_n or A_n, with its mean validation gradient."""

    point: Tree
    kept_at: jax.Array
    mean: Tree
    finite: jax.Array

    @classmethod
    def start(cls, params: Tree) -> "Frozen":
        return cls(
            trees.new_buffer(params), trees.new_count(), trees.new_buffer(params), trees.new_count()
        )

    def validate(self, order: InOrder, flag: jax.Array, visit: Visit) -> "Frozen":
        counts = flag & visit.grad_norm.is_finite
        finite = trees.count_if(counts, self.finite)
        share = 1 / finite.astype(trees.wide_dtype(self.mean))
        mean = order.when(counts, lambda old: trees.blend(old, visit.grads, share), self.mean)
        return Frozen(visit.store(order, flag, self.point), self.kept_at, mean, finite)

    def freeze(self, order: InOrder, flag: jax.Array, source: Reservoir) -> "Frozen":
        return Frozen(
            point=order.when(flag, lambda _: source.point, self.point),
            kept_at=jnp.where(flag, source.kept_at, self.kept_at),
            mean=self.mean,
            finite=jnp.where(flag, 0, self.finite),
        )


class DoublingReports(NamedTuple):
    report: Report
    storm: Frozen
    adagrad: Frozen
    candidate: jax.Array  # Whose validation gradient is next: 0 for V_n, 1 for A_n.

    @classmethod
    def start(cls, params: Tree) -> "DoublingReports":
        return cls(
            Report.start(params, 2), Frozen.start(params), Frozen.start(params), trees.new_count()
        )

    def advance(
        self, order: InOrder, visit: Visit, storm: StormPath, adagrad: AdaGradPath
    ) -> tuple["DoublingReports", jax.Array]:
        """Takes in a visit that the paths have seen. Returns the next stage too."""
        validates, t = visit.at(Stage.VALIDATE), adagrad.rounds
        frozen = [
            old.validate(order, validates & (self.candidate == i), visit)
            for i, old in enumerate((self.storm, self.adagrad))
        ]
        ends_round = (validates & (self.candidate == 1)) | (visit.at(Stage.ADAGRAD) & (t == 1))
        is_checkpoint = ends_round & (t & (t - 1) == 0)

        reports = is_checkpoint & (t > 1)
        norms = [validation_norm(order, reports, each.mean, each.finite) for each in frozen]
        winner = (norms[0] > norms[1]).astype(jnp.int32)
        report = self.report.renew(
            order,
            reports,
            lambda: choose(winner, [each.point for each in frozen]),
            winner,
            choose(winner, [each.kept_at for each in frozen]),
            jnp.stack(norms),
        )
        stage = first_match(
            (ends_round, Stage.STORM_OPEN),
            (visit.at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
            (visit.at(Stage.STORM_START, Stage.STORM_CLOSE), Stage.ADAGRAD),
            otherwise=Stage.VALIDATE,
        )
        return DoublingReports(
            report=report,
            storm=frozen[0].freeze(order, is_checkpoint, storm.reservoir),
            adagrad=frozen[1].freeze(order, is_checkpoint, adagrad.reservoir),
            candidate=jnp.where(validates, 1 - self.candidate, self.candidate),
        ), stage

    def steer(
        self, order: InOrder, stage: jax.Array, query: Query, storm: StormPath, adagrad: AdaGradPath
    ) -> Query:
        """Asks for the candidate, if `stage` validates one."""
        validates = is_in(stage, Stage.VALIDATE)
        query = query.go_to(order, validates & (self.candidate == 0), lambda: self.storm.point)
        return query.go_to(order, validates & (self.candidate == 1), lambda: self.adagrad.point)
