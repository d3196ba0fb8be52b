"""Seconds to the same test loss, with and without compiling, from the table of steps."""

import functools
from typing import Any

import numpy as np

from benchmarks import reporting
from benchmarks.cost.interfaces import timed
from benchmarks.harness.gain import gain
from benchmarks.harness.training import Trainer, Trial

IS_TIMED = True
CELLS = [(workload, "all") for workload in ("autoencoder", "transformer", "larger transformer")]
STRETCH = 40


def measure(workload: str, _: str) -> Any:
    return timings(workload, reporting.load("steps")["rows"][workload])


def timings(workload: str, results: Any) -> Any:
    """Adds the seconds of compiling, and of each stretch of a run. The methods take turns."""
    found, runs = {}, {}
    for method, result in results.items():
        trainer = Trainer(workload, method, lanes=1)
        lanes, order = trainer.arguments([Trial(result["settings"] | {"horizon": trainer.steps})])
        carry, others = trainer.start(lanes), (lanes, order, trainer.splits.train)
        seconds, step = timed(
            lambda t=trainer, x=(carry, *others): t.step.lower(*x, np.int32(0)).compile()
        )
        found[method], runs[method] = (
            result | {"compiling": seconds, "stretches": []},
            (step, carry, others),
        )

    def advanced(step: Any, carry: Any, others: Any, first: int) -> Any:
        for t in np.arange(first, first + STRETCH, dtype=np.int32):
            carry = step(carry, *others, t)
        return carry

    for first in range(0, trainer.steps, STRETCH):
        for method, (step, carry, others) in runs.items():
            seconds, carry = timed(advanced, step, carry, others, first)
            runs[method] = step, carry, others
            found[method]["stretches"].append(round(seconds, 4))
    return found


def _seconds(result: Any, with_compiling: bool, updates: float) -> float:
    totals = np.cumsum([with_compiling * result["compiling"], *result["stretches"]])
    return np.interp(updates, STRETCH * np.arange(len(totals)), totals)


def tables(rows: Any) -> str:
    body = []
    for workload, row in rows.items():
        ours, rivals = row["all"]["eigentune"], [x for x in row["all"] if x != "eigentune"]
        for with_compiling in (False, True):
            costs = {
                m: functools.partial(_seconds, x, with_compiling) for m, x in row["all"].items()
            }
            gains = [gain(ours, row["all"][m], costs["eigentune"], costs[m]) for m in rivals]
            wholes = " / ".join(f"{cost(np.inf):.1f}" for cost in costs.values())
            body.append([workload, "with" if with_compiling else "without", *gains, wholes])
    whole = f"A whole run, s: {' / '.join(costs)}"
    return reporting.table(["Fewer seconds than", "Compiling", *rivals, whole], body)
