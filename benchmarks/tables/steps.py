"""Steps to the same test loss, for eigentune and for tuned AdamW, Muon and SOAP."""

from itertools import product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import reporting
from benchmarks.harness.gain import Gain, best_so_far, gain, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tuned
from benchmarks.optimizers import NO_CLIPPING

WORKLOADS = ("MLP", "CNN", "autoencoder", "transformer", "larger transformer")
RIVALS = ("AdamW", "Muon", "SOAP")
CELLS = list(product(WORKLOADS, (*RIVALS, "eigentune")))
SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 1)  # A schedule needs a run for each horizon.


def measure(workload: str, method: str) -> Any:
    trainer = Trainer(workload, method)
    return tuned(trainer, trainer.method.choices, (1,) if method in RIVALS else SHARES)


def gains(rows: Any) -> str:
    def column(rival: str) -> list[Any]:
        found = [gain(row["eigentune"], row[rival]) for row in rows.values()]
        return [*found, Gain.mean(found)]

    *rivals, _ = next(iter(rows.values()))
    body = zip([*rows, "Geometric mean"], *map(column, rivals), strict=True)
    return reporting.table(["Fewer steps than", *rivals], body)


def tables(rows: Any) -> str:
    def settings(workload: str, method: str) -> str:
        values = (value for _, value in sorted(rows[workload][method]["settings"].items()))
        return ", ".join("none" if value == NO_CLIPPING else f"{value:g}" for value in values)

    names = {m: ", ".join(sorted(result["settings"])) for m, result in rows["MLP"].items()}
    return "\n\n".join(
        [
            gains(rows),
            reporting.grid("Test loss", rows, lambda w, m: score(rows[w][m])),
            reporting.table(
                ["Tuned settings", *(f"{m}: {names[m]}" for m in names)],
                ([w, *(settings(w, m) for m in names)] for w in rows),
            ),
        ]
    )


def plot(rows: Any) -> Any:
    figure, panels = plt.subplots(1, len(rows), figsize=(13, 3.2), layout="constrained")
    for panel, (workload, row) in zip(panels.flat, rows.items(), strict=True):
        ours = row["eigentune"]
        panel.plot(ours["steps"], np.mean(ours["test"], 0), "ko-", label="eigentune")
        for color, rival in enumerate(RIVALS):
            loss = best_so_far(row[rival]).mean()
            panel.plot(row[rival]["steps"], loss, f"C{color}s", label=rival)
            panel.axhline(loss, linestyle=":", color=f"C{color}")
        panel.set_title(workload)
    figure.supxlabel("steps in the run")
    figure.supylabel("final test loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
