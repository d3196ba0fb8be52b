"""Epochs to a base's best loss at a constant rate, for the methods that wrap it."""

from itertools import product
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import reporting
from benchmarks.harness.gain import Gain, best_so_far, gain, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested, tuned
from benchmarks.optimizers import BASES, EPOCHS

TOO_LOW = "MLP, a tenth of the rate"
EPOCH = dict.fromkeys(["least squares", "logistic", "MLP", TOO_LOW, "autoencoder", "CNN"], 390)
EPOCH["transformer"] = 250
METHODS = [base + x for base in BASES for x in ("", ", cosine", ", CT-AGD")]
OTHERS = ["AdamW, averaged", "AdamW, schedule-free"]
CELLS = [
    *product(["least squares", "logistic", "MLP", "autoencoder"], METHODS + OTHERS),
    *product(["logistic", "MLP"], ["SGD, paper CT-AGD"]),
    *product([TOO_LOW], [x for x in METHODS if "cosine" not in x]),
    *product(["CNN"], METHODS[3:6]),
    *product(["transformer"], METHODS),
]


def trainer_of(workload: str, method: str) -> Trainer:
    name = "MLP" if workload == TOO_LOW else workload
    return Trainer(name, method, EPOCHS * EPOCH[workload], checks=4 * EPOCHS, lanes=3)


def measure(workload: str, method: str) -> Any:
    fixed = {"warm_up": 0.5 / EPOCHS, "weight_decay": 0.1, "final": float("cosine" not in method)}
    if workload == TOO_LOW:
        rate = measure("MLP", method.split(",")[0])["settings"]["rate"] / 10
        return tested(trainer_of(workload, method), fixed | {"rate": rate})
    return tuned(trainer_of(workload, method), {name: (value,) for name, value in fixed.items()})


def tables(rows: Any) -> str:
    def gains(method: str, metric: str) -> list[Any]:
        base = method.split(",")[0]
        found = {
            workload: gain(*(row[m] | {"test": row[m][metric]} for m in (method, base)))
            for workload, row in rows.items()
            if method in row and metric in row[base]
        }
        shown = (workload for workload, row in rows.items() if metric in row["AdamW"])
        return [method, *(found.get(w, "") for w in shown), Gain.mean(list(found.values()))]

    def fewer(title: str, metric: str) -> str:
        shown = [workload for workload, row in rows.items() if metric in row["AdamW"]]
        body = (gains(method, metric) for method in sorted(rows["MLP"]) if method not in BASES)
        return reporting.table([title, *shown, "Geometric mean"], body)

    def loss(workload: str, method: str) -> str:
        result = rows[workload][method]
        return f"{score(result, '.4f')} ({result['settings']['rate']:.2g})"

    return "\n\n".join(
        [
            fewer("Fewer epochs to the base's best loss", "test"),
            fewer("Fewer epochs to its best accuracy", "error rate"),
            reporting.grid("Best test loss (rate)", rows, loss),
        ]
    )


def plot(rows: Any) -> Any:
    rows = {
        workload: rows[workload] for workload in ("logistic", "MLP", "autoencoder", "transformer")
    }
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
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
