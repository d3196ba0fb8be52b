"""Tuning on the validation split with seed 0, then new seeds on the test split."""

import math
from typing import Any

from benchmarks.convergence import tuning
from benchmarks.convergence.training import Curve, Settings, Trainer
from benchmarks.convergence.workloads import Workload
from benchmarks.records import Records
from benchmarks.steps_to_loss.methods import BASELINES, METHODS

CHECKS = 16  # Of a run with no schedule, whose answer is read at each.


def measure(name: str, workload: Workload, horizon: int, records: Records) -> dict[str, Any]:
    """A baseline is tuned and tested at `horizon`. Ours keep one rate, tuned at half of it."""
    method = METHODS[name]
    trainer = Trainer(workload, method.optimizer)
    if name in BASELINES:
        tuned_at, runs = horizon, [[horizon]]
    elif method.is_scheduled:  # A schedule needs a run for each horizon.
        tuned_at, runs = horizon // 2, [[horizon // 4], [horizon // 2], [horizon]]
    else:
        tuned_at, runs = horizon // 2, [[horizon * (i + 1) // CHECKS for i in range(CHECKS)]]

    def losses(settings: Settings, checks: list[int], seed: int) -> Curve:
        return tuning.recorded(records, trainer, settings | {"horizon": checks[-1]}, seed, checks)

    trials = tuning.search(
        lambda settings: tuning.best_loss(losses(settings, [tuned_at], 0)),
        workload.first_rates["AdamW" if name == "AdamW" else "Muon"],
        method.choices,
    )
    best = trials[0][1]
    return {
        "settings": best,
        "trials": [s | {"loss": loss if loss < math.inf else None} for loss, s in trials],
        "steps": [steps for run in runs for steps in run],
        "test": [[x for run in runs for x in losses(best, run, seed)] for seed in tuning.SEEDS],
    }
