"""The tables and the plot, from saved results: `rows[workload][method]`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import reporting
from benchmarks.pretraining.contest import MAIN, marks
from benchmarks.steps_to_loss.methods import EIGENTUNE
from benchmarks.steps_to_loss.report import Gain, gain

Row = Mapping[str, Mapping[str, Any]]


def _fewer_steps(row: Row, name: str, baseline: str) -> Gain:
    losses = np.nan_to_num(np.array(row[name]["losses"], float), nan=np.inf)
    return gain(row[name]["steps"], losses, row[baseline]["losses"][-1], row[baseline]["steps"][-1])


def _seconds(result: Mapping[str, Any], steps: float) -> float:
    return float(np.interp(steps, [0, *marks(result["steps"][-1])], [0, *result["seconds"]]))


def _fewer_seconds(row: Row, name: str, baseline: str) -> Gain:
    steps = _fewer_steps(row, name, baseline)
    ours = _seconds(row[name], row[baseline]["steps"][-1] / steps.factor)
    return steps._replace(factor=row[baseline]["seconds"][-1] / ours)


def _with_every_method(rows: Mapping[str, Row]) -> Mapping[str, Row]:
    return {title: row for title, row in rows.items() if "half" not in title}


def _whole(title: str, row: Row) -> str:
    def cells(name: str) -> list[str]:
        result, steps = row[name], _fewer_steps(row, name, "AdamW")
        needed = row["AdamW"]["steps"][-1] / steps.factor
        bound = {"over ": "under ", "under ": "over "}.get(steps.bound, "")
        return [
            name,
            f"{result['losses'][-1]:.3f} ({result['settings']['rate']:g})",
            f"{bound}{needed:.0f}",
            f"{bound}{_seconds(result, needed):.1f}",
            f"{result['compile']:.1f}",
            f"{result['bytes'] / 2**20:.0f}",
        ]

    columns = ["Final loss (rate)", "Steps to AdamW's", "Seconds", "Compiling, s", "Peak MiB"]
    return reporting.table([title, *columns], map(cells, row))


def tables(rows: Mapping[str, Row]) -> str:
    def cells(title: str) -> list[str]:
        measures = _fewer_steps, _fewer_seconds
        return [title, *(str(f(rows[title], EIGENTUNE, x)) for x in MAIN[:2] for f in measures)]

    columns = [f"Fewer {what} than {name}" for name in MAIN[:2] for what in ("steps", "seconds")]
    whole = [_whole(title, row) for title, row in _with_every_method(rows).items()]
    return "\n\n".join([*whole, reporting.table([EIGENTUNE, *columns], map(cells, rows))])


def plot(rows: Mapping[str, Row], path: Path) -> None:
    whole = _with_every_method(rows)
    figure, panels = plt.subplots(
        1, len(whole), figsize=(10, 4), layout="constrained", squeeze=False
    )
    for panel, (title, row) in zip(panels[0], whole.items(), strict=True):
        for name, result in row.items():
            panel.semilogx(*zip(*result["rates"], strict=True), "o-", label=name)
        panel.set(title=title, xlabel="rate", ylabel="final validation loss")
        rates = sorted({rate for result in row.values() for rate, _ in result["rates"]})
        panel.set_xticks(rates, [f"{rate:g}" for rate in rates])
        panel.minorticks_off()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)
    plt.close(figure)
