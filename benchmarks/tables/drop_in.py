"""Eigentune where AdamW stood: each at its best of a third, one and three times the usual rate."""

from itertools import product
from typing import Any

from benchmarks import reporting
from benchmarks.harness.gain import best_so_far, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested
from benchmarks.workloads import DROP_IN

CELLS = list(product(DROP_IN, ("AdamW", "eigentune")))
FACTORS = {"a third of the rate": 1 / 3, "the usual rate": 1, "three times": 3}


def measure(workload: str, method: str) -> Any:
    trainer = Trainer(workload, method, lanes=3)
    usual = {x: v for x, v in trainer.workload.usual.items() if method == "AdamW" or x != "b1"}
    return [tested(trainer, usual | {"rate": f * trainer.workload.rate}) for f in FACTORS.values()]


def tables(rows: Any) -> str:
    def cells(workload: str, method: str) -> list[str]:
        results = rows[workload][method]
        best = min(results, key=lambda result: best_so_far(result).mean())
        bold = ("**{}**" if result is best else "{}" for result in results)
        return [workload, method, *map(str.format, bold, (score(x, ".3g") for x in results))]

    return reporting.table(["Score", "", *FACTORS], (cells(w, m) for w in rows for m in rows[w]))
