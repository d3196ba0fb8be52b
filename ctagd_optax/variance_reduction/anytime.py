"""Algorithm 2: adaptive variance reduction that may be stopped at any time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.checks import Variant
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.constants import ADAGRAD_STEP_FACTOR
from ctagd_optax.variance_reduction.doubling_reports import DoublingReports
from ctagd_optax.variance_reduction.frequent_reports import FrequentReports
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.samples import Key, Samples, check_key
from ctagd_optax.variance_reduction.stages import Stage, is_in, stage_diagnostics
from ctagd_optax.variance_reduction.tournament import norm_diagnostics
from ctagd_optax.variance_reduction.two_paths import AdaGradPath, StormPath, Visit


class AnytimeState(NamedTuple):
    """State of `anytime_vr`."""

    stage: jax.Array
    samples: Samples
    query: Query
    storm: StormPath
    adagrad: AdaGradPath
    reports: DoublingReports | FrequentReports

    def answer(self) -> tuple[jax.Array, Tree]:
        return self.samples.gradients > 0, self.reports.report.point

    def diagnostics(self) -> dict[str, jax.Array]:
        report = self.reports.report
        return {
            **self.samples.diagnostics(),
            **stage_diagnostics(self.stage),
            **norm_diagnostics(report.norms),
            "winner": report.winner,
            "winner_age": self.samples.gradients - report.winner_at,
            "query_drift": self.query.drift,
        }


def anytime_vr(
    key: Key, *, step_scale: ArrayLike = 1.0, variant: Variant = "practical"
) -> optax.GradientTransformationExtraArgs:
    """Tuning-free variance reduction that needs no budget (Algorithm 2).

    It runs normalized STORM and AdaGrad-Norm side by side, and now and then validates candidates
    from both to renew its answer. It has the rates of `adaptive_vr`, with log factors under noise.

    One update is one gradient, at `params`, which hops between the paths and the candidates:
    **always evaluate and save `eval_params(opt_state, params)`**. It comes last in a chain, but
    for projections.

    Args:
        key: An int or a random key, for the reservoirs and `sample_key`.
        step_scale: Multiplies every step length.
        variant: `"paper"` reports a random iterate from the first half of the run. `"practical"`
            has the same rates, prefers an average of recent iterates, and reports more often.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return x - 1 + jax.random.normal(key, x.shape)
        >>> result = co.minimize(grad_fn, jnp.zeros(2), co.anytime_vr(key=0), 2000)
        >>> bool(abs(result.params - 1).max() < 0.2)
        True

    References:
        Jiang, Wang and Li, "Adaptive Variance Reduction without Knowing Oracle Smoothness",
        https://arxiv.org/abs/2610.13799.
    """
    check_key(key)
    checks.positive("step_scale", step_scale)
    checks.option("variant", variant, Variant)
    practical = variant == "practical"
    reports = FrequentReports if practical else DoublingReports

    def init(params: Tree) -> AnytimeState:
        checks.real_leaves("params", params)
        return AnytimeState(
            stage=trees.new_count(int(Stage.STORM_START)),
            samples=Samples.start(key),
            query=Query.start(params),
            storm=StormPath.start(params, key),
            adagrad=AdaGradPath.start(params, key, practical),
            reports=reports.start(params),
        )

    def update(
        updates: Tree, state: Any, params: Tree = None, *, same_sample: ArrayLike = True, **_: Any
    ) -> tuple[Tree, AnytimeState]:
        checks.update_arguments(updates, params, state.query.point)
        return _step(state, updates, params, step_scale, same_sample, practical)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnames="practical")
def _step(
    state: AnytimeState,
    grads: Tree,
    params: Tree,
    step_scale: ArrayLike,
    same_sample: ArrayLike,
    practical: bool,
) -> tuple[Tree, AnytimeState]:
    order = InOrder()
    count = state.samples.gradients
    visit = Visit(state.stage, count, grads, norms.norm(grads), lambda: state.query.reached(params))
    query = state.query.measure_drift(order, count > 0, params)
    report = state.reports.report
    reports = state.reports._replace(
        report=report._replace(point=visit.store(order, count == 0, report.point))
    )

    storm = state.storm.observe(order, visit, jnp.asarray(same_sample, bool), practical)
    adagrad = state.adagrad.observe(order, visit, practical)
    reports, stage = reports.advance(order, visit, storm, adagrad)

    query = storm.step(order, visit, query, params, step_scale)
    adagrad_rate = step_scale * (ADAGRAD_STEP_FACTOR if practical else 1)
    query = adagrad.step(order, visit, query, params, adagrad_rate)

    was_adagrad, is_adagrad = visit.at(Stage.ADAGRAD), is_in(stage, Stage.ADAGRAD)
    kept = order.when(was_adagrad & ~is_adagrad, lambda _: query.point, adagrad.point)
    adagrad = adagrad._replace(point=kept)
    query = query.go_to(order, is_adagrad & ~was_adagrad, lambda: adagrad.point)
    query = query.go_to(order, is_in(stage, Stage.STORM_OPEN), lambda: storm.point)
    updates, query = reports.steer(order, stage, query, storm, adagrad).updates(grads, params)
    samples = state.samples.advance(visit.grad_norm.is_finite, is_in(stage, Stage.STORM_CLOSE))
    return updates, AnytimeState(stage, samples, query, storm, adagrad, reports)
