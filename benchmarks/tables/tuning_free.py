"""The variance-reduction methods with no setting but the budget, beside Prodigy and tuned Adam."""

from itertools import product
from typing import Any

import jax
import numpy as np

from benchmarks import reporting
from benchmarks.harness.gain import best_so_far
from benchmarks.harness.training import Trainer, Trial
from benchmarks.harness.tuning import tested, tuned
from benchmarks.workloads.small import HELD_OUT, PROBLEMS

ADAM = "AdamW, cosine"
METHODS = ("adaptive_vr", "anytime_vr", "Prodigy, cosine", ADAM)
CELLS = list(product(PROBLEMS, METHODS))
LONGER = 4  # The budgets of the run that finds the floor.


def measure(workload: str, method: str) -> Any:
    trainer = Trainer(workload, method, lanes=3)
    if method != ADAM:
        return tested(trainer, {"rate": 1.0})
    result = tuned(trainer, {"weight_decay": (0.0,), "warm_up": (0.0, 0.1)}, stride=10)
    settings, problem = result["settings"], trainer.workload
    longer = Trainer(workload, method, LONGER * trainer.steps, lanes=3)
    floor = longer.curves([Trial(settings | {"rate": settings["rate"] / x}) for x in (1, 3)]).min()
    start = problem.score(problem.start(jax.random.key(0)), trainer.splits.test, None)
    return result | {"start": float(start), "floor": floor}


def tables(rows: Any) -> str:
    body, ratios = [], []
    for name, row in rows.items():
        start, losses = (
            row[ADAM]["start"],
            np.array([np.median(best_so_far(row[m])) for m in METHODS]),
        )
        floor = min(row[ADAM]["floor"], *losses)
        excess = losses - floor + 1e-6 * (start - floor)  # A millionth of the descent is a tie.
        ratios.append(excess / excess[-1])
        body.append(
            [name + " (held out)" * (name in HELD_OUT), *(f"{x:.4g}" for x in (start, *losses))]
        )
    medians = (f"{x:.2f}×" for x in np.median(ratios, 0))
    body.append(["**Median excess loss, over Adam's**", "", *medians])
    return reporting.table(["Loss", "start", *METHODS[:-1], "tuned Adam"], body)
