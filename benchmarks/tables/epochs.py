"""Epochs to a base's best loss at a constant rate, for the methods that wrap it."""

from itertools import product
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import reporting
from benchmarks.harness.gain import Gain, best_so_far, gain, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tuned
from benchmarks.optimizers import BASES, EPOCHS

EPOCH = {"logistic": 390, "MLP": 390, "CNN": 390, "transformer": 250}
METHODS = (
    *(base + x for base in BASES for x in ("", ", cosine", ", centroid Newton")),
    *(base + x for base in ("SGD", "AdamW") for x in (", CT-AGD", ", paper CT-AGD")),
    "AdamW, schedule-free",
)
CELLS = list(product(EPOCH, sorted(METHODS)))


def measure(workload: str, method: str) -> Any:
    fixed = {"warm_up": 0.5 / EPOCHS, "weight_decay": 0.1, "final": float("cosine" not in method)}
    trainer = Trainer(workload, method, EPOCHS * EPOCH[workload], checks=4 * EPOCHS, lanes=3)
    return tuned(trainer, {name: (value,) for name, value in fixed.items()})


def tables(rows: Any) -> str:
    def gains(method: str) -> list[Any]:
        found = [gain(row[method], row[method.split(",")[0]]) for row in rows.values()]
        return [method, *found, Gain.mean(found)]

    def loss(workload: str, method: str) -> str:
        return f"{score(rows[workload][method])} ({rows[workload][method]['settings']['rate']:.2g})"

    headers = ["Fewer epochs than its base at a constant rate", *rows, "Geometric mean"]
    body = (gains(method) for method in rows["MLP"] if method not in BASES)
    return (
        reporting.table(headers, body)
        + "\n\n"
        + reporting.grid("Best test loss (rate)", rows, loss)
    )


def plot(rows: Any) -> Any:
    figure, panels = plt.subplots(1, len(rows), figsize=(13, 4), layout="constrained")
    for panel, (workload, row) in zip(panels, rows.items(), strict=True):
        curves = {m: best_so_far(result).mean(0) for m, result in row.items() if "AdamW" in m}
        for method, curve in curves.items():
            panel.plot(
                [steps / EPOCH[workload] for steps in row[method]["steps"]], curve, label=method
            )
        low, high = (f(curve[-1] for curve in curves.values()) for f in (min, max))
        panel.set(
            title=workload, xlabel="epochs", ylim=(1.1 * low - 0.1 * high, 2.2 * high - 1.2 * low)
        )
    panels[0].set_ylabel("best test loss so far")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
