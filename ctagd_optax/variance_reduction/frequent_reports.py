"""Algorithm 2's practical reports: the paths pause for a short tournament as the run grows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import candidates
from ctagd_optax.variance_reduction.constants import (
    ADAGRAD_STEPS_PER_PAIR,
    RESERVOIR_HANDICAP,
    SMALL_GRADIENT,
)
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.report import Report
from ctagd_optax.variance_reduction.stages import Stage, first_match, is_in
from ctagd_optax.variance_reduction.tournament import Tournament, choose
from ctagd_optax.variance_reduction.two_paths import AdaGradPath, StormPath, Visit

# The candidates: AdaGrad's average and reservoir, then STORM's.
_HANDICAPS = (1, RESERVOIR_HANDICAP, 1, RESERVOIR_HANDICAP)


class FrequentReports(NamedTuple):
    report: Report
    adagrad_average: Tree
    storm_average: Tree
    mean: Tree  # The current candidate's mean gradient.
    leader: Tree  # As it was validated, so after any projection.
    tournament: Tournament
    reported_at: jax.Array  # Gradients used at the last report.
    paused_at: jax.Array  # Gradients used when the paths last paused.

    @classmethod
    def start(cls, params: Tree) -> "FrequentReports":
        return cls(
            report=Report.start(params, len(_HANDICAPS)),
            adagrad_average=trees.new_buffer(params),
            storm_average=trees.new_buffer(params),
            mean=trees.new_buffer(params),
            leader=trees.new_buffer(params),
            tournament=Tournament.start(params, len(_HANDICAPS)),
            reported_at=trees.new_count(),
            paused_at=trees.new_count(),
        )

    def advance(
        self, order: InOrder, visit: Visit, storm: StormPath, adagrad: AdaGradPath
    ) -> tuple["FrequentReports", jax.Array]:
        """Takes in a visit that the paths have seen. Returns the next stage too."""
        ends_pair = visit.at(Stage.STORM_START, Stage.STORM_CLOSE)
        at_adagrad, validates = visit.at(Stage.ADAGRAD), visit.at(Stage.VALIDATE)
        adagrad_average = candidates.average_in(
            order, at_adagrad, self.adagrad_average, visit.point, adagrad.rounds
        )
        storm_average = candidates.average_in(
            order, ends_pair, self.storm_average, visit.point, storm.rounds
        )

        # A STORM path that has mostly been paused has nothing to offer.
        has_kept_up = storm.rounds >= adagrad.rounds // (4 * ADAGRAD_STEPS_PER_PAIR)
        entrants = jnp.where(has_kept_up, 4, 2)
        samples = 1 + (self.reported_at.astype(jnp.float32) ** (2 / 3) / 16).astype(jnp.int32)
        mean = order.when(
            validates & visit.grad_norm.is_finite,
            lambda old: trees.blend(old, visit.grads, self.tournament.share),
            self.mean,
        )
        tournament = self.tournament.record(
            order,
            validates,
            visit.grad_norm,
            mean,
            samples=samples,
            handicaps=_HANDICAPS,
            beyond_noise=True,
        )
        is_judged = validates & (tournament.taken == 0)
        leads = is_judged & (tournament.leader == self.tournament.candidate)
        leader = visit.store(order, leads, self.leader)

        reports = is_judged & (tournament.candidate >= entrants)
        times = [self.paused_at, adagrad.reservoir.kept_at, self.paused_at, storm.reservoir.kept_at]
        report = self.report.renew(
            order,
            reports,
            lambda: leader,
            tournament.leader,
            choose(tournament.leader, times),
            jnp.where(jnp.arange(len(_HANDICAPS)) < entrants, tournament.norms, 0),
        )

        # Pause in time to report before the run has grown by a fifth.
        used = visit.number + 1
        needed = entrants * samples + 2
        pauses = at_adagrad & (used - self.reported_at + needed >= self.reported_at // 5)
        stage = first_match(
            (pauses | (validates & ~reports), Stage.VALIDATE),
            (visit.at(Stage.STORM_OPEN), Stage.STORM_CLOSE),
            (~ends_pair & _storm_may_run(storm, adagrad), Stage.STORM_OPEN),
            otherwise=Stage.ADAGRAD,
        )
        return FrequentReports(
            report=report,
            adagrad_average=adagrad_average,
            storm_average=storm_average,
            mean=mean,
            leader=leader,
            tournament=tournament._replace(candidate=jnp.where(reports, 0, tournament.candidate)),
            reported_at=jnp.where(reports, used, self.reported_at),
            paused_at=jnp.where(pauses, used, self.paused_at),
        ), stage

    def steer(
        self, order: InOrder, stage: jax.Array, query: Query, storm: StormPath, adagrad: AdaGradPath
    ) -> Query:
        """Asks for the candidate, if `stage` starts to validate one."""
        points = [
            self.adagrad_average,
            adagrad.reservoir.point,
            self.storm_average,
            storm.reservoir.point,
        ]
        is_next = is_in(stage, Stage.VALIDATE) & (self.tournament.taken == 0)
        return query.go_to(order, is_next, lambda: choose(self.tournament.candidate, points))


def _storm_may_run(storm: StormPath, adagrad: AdaGradPath) -> jax.Array:
    """STORM takes its turn only while the noise of its corrections is within an allowance.

    Under average smoothness that noise is bounded, so the growing allowance soon never binds.
    With a fresh sample each time it grows with every pair, and STORM gets about t^(1/3) of them.
    """
    t = like(adagrad.rounds, storm.noise)
    typical_gradient = adagrad.scale.value / jnp.sqrt(t) + SMALL_GRADIENT
    has_turn = storm.rounds <= adagrad.rounds // ADAGRAD_STEPS_PER_PAIR
    return has_turn & (storm.noise <= typical_gradient * t ** (1 / 6))
