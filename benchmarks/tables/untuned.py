"""Gradients to tuned AdamW's test loss, for eigentune's direction with no tuning at all."""

from itertools import product
from typing import Any

import numpy as np

from benchmarks import reporting
from benchmarks.harness.gain import Gain, gain, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested

WORKLOADS = ("MLP", "CNN", "autoencoder", "transformer")
METHODS = ("adaptive_vr, eigentune", "anytime_vr, eigentune")
CELLS = list(product(WORKLOADS, METHODS))
SHARES = (0.25, 0.5, 1)  # Each budget needs a run of its own.


def measure(workload: str, method: str) -> Any:
    whole = Trainer(workload, method, checks=8, lanes=3)
    if "anytime" in method:
        return tested(whole, {"rate": 1.0})
    budgets = [round(share * whole.steps) for share in SHARES]
    runs = [tested(Trainer(workload, method, steps, lanes=3), {"rate": 1.0}) for steps in budgets]
    losses = np.hstack([run["test"] for run in runs]).tolist()
    return {"settings": runs[0]["settings"], "steps": budgets, "test": losses}


def tables(rows: Any) -> str:
    tuned = reporting.load("steps")["rows"]

    def column(method: str) -> list[Any]:
        found = [gain(row[method], tuned[workload]["AdamW"]) for workload, row in rows.items()]
        return [*found, Gain.mean(found)]

    body = zip([*rows, "Geometric mean"], *map(column, METHODS), strict=True)
    gains = reporting.table(["Fewer gradients than tuned AdamW", *METHODS], body)
    return gains + "\n\n" + reporting.grid("Best test loss", rows, lambda w, m: score(rows[w][m]))
