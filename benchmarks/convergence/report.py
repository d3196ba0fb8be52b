"""The tables and the plot, from saved results: `rows[workload]` as `__main__.measure` makes it."""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import reporting
from benchmarks.convergence.methods import BASELINES, METHODS
from benchmarks.convergence.training import CHECKS_PER_EPOCH

Row = Mapping[str, Any]
Rows = Mapping[str, Row]
USUAL = "AdamW, cosine"
PLOTTED = (
    "AdamW, constant",
    USUAL,
    "AdamW, schedule-free",
    "Muon, cosine",
    "AdamW, centroid Newton",
    "Muon, centroid Newton",
)
TIMED = (*PLOTTED[1:], "AdamW, cosine, centroid Newton", "Muon, cosine, centroid Newton")


def best_so_far(row: Row, method: str) -> np.ndarray:
    """At each check, the mean over the seeds of the best test loss yet."""
    curves = np.array(row["methods"][method]["test"], float)
    return np.fmin.accumulate(curves, axis=1).mean(axis=0)


def epochs_to(row: Row, method: str, baseline: str) -> float | None:
    """The epochs that `method` needs to match the best of `baseline`, if it ever does."""
    (checks,) = np.nonzero(best_so_far(row, method) <= best_so_far(row, baseline)[-1])
    return (checks[0] + 1) / CHECKS_PER_EPOCH if len(checks) else None


class Gain(NamedTuple):
    factor: float  # For a miss, an upper bound: as if the whole horizon had been enough.
    is_miss: bool

    def __str__(self) -> str:
        return "miss" if self.is_miss else f"{self.factor:.2f}×"


def gain(row: Row, method: str, baseline: str) -> Gain:
    ours, theirs = epochs_to(row, method, baseline), epochs_to(row, baseline, baseline)
    return Gain((theirs or row["epochs"]) / (ours or row["epochs"]), ours is None)


def _gain_cells(gains: list[Gain]) -> list[str]:
    mean = f"{statistics.geometric_mean(g.factor for g in gains):.2f}×"
    misses = sum(g.is_miss for g in gains)
    return [*map(str, gains), "miss" if misses == len(gains) else "under " * (misses > 0) + mean]


def _present(rows: Rows, methods: Iterable[str]) -> list[str]:
    return [m for m in methods if all(m in row["methods"] for row in rows.values())]


def _same_base(rows: Rows, schedule: str) -> str:
    def cells(method: str) -> list[str]:
        baseline = f"{METHODS[method].base}, {schedule}"
        return [method, *_gain_cells([gain(row, method, baseline) for row in rows.values()])]

    methods = [m for m in _present(rows, METHODS) if m not in BASELINES or "free" in m]
    return reporting.table(
        [f"Fewer epochs than its base, {schedule}", *rows, "Geometric mean"], map(cells, methods)
    )


def _best_optax(row: Row) -> str:
    return min((m for m in BASELINES if m in row["methods"]), key=lambda m: best_so_far(row, m)[-1])


def _against_the_best(rows: Rows) -> str:
    body = [["The best Optax optimizer is", *map(_best_optax, rows.values()), ""]]
    for method in _present(rows, (m for m in TIMED if m not in BASELINES)):
        gains = [gain(row, method, _best_optax(row)) for row in rows.values()]
        body.append([method, *_gain_cells(gains)])
    return reporting.table(["Fewer epochs than the best of Optax", *rows, "Geometric mean"], body)


def _cost(rows: Rows) -> str:
    def cell(row: Row, method: str) -> str:
        epochs = epochs_to(row, method, USUAL)
        if epochs is None:
            return "miss"
        steps = epochs * row["steps_per_epoch"]
        return f"{epochs:g} / {steps:,.0f} / {steps * row['seconds_per_step'][method]:.1f}"

    def cells(method: str) -> list[str]:
        mean = _gain_cells([gain(row, method, USUAL) for row in rows.values()])[-1]
        return [method, *(cell(row, method) for row in rows.values()), mean]

    title = f"Epochs / gradients / seconds to match {USUAL}"
    return reporting.table([title, *rows, "Fewer epochs"], map(cells, _present(rows, TIMED)))


def _losses(rows: Rows) -> str:
    def cell(row: Row, method: str) -> str:
        result = row["methods"][method]
        best = np.nanmin(np.array(result["test"], float), axis=1)
        edge = ", at the edge" if result["is_at_edge"] else ""
        return f"{best.mean():.3f} ± {best.std(ddof=1):.3f} ({result['rate']:.2g}{edge})"

    return reporting.table(
        ["Best test loss (tuned rate)", *rows],
        ([m, *(cell(row, m) for row in rows.values())] for m in _present(rows, METHODS)),
    )


def _defaults(rows: Rows) -> str:
    body = []
    for method, labels in next(iter(rows.values()))["defaults"].items():
        default, *others = labels
        sweeps = [row["defaults"][method] for row in rows.values()]
        body.append([f"{method}: defaults", *(f"{s[default]:.3f}" for s in sweeps), ""])
        for label in others:
            (change,) = set(label.split()) - set(default.split())
            ratios = [sweep[label] / sweep[default] for sweep in sweeps]
            changes = [f"{x - 1:+.1%}" for x in (*ratios, statistics.geometric_mean(ratios))]
            body.append([f"… `{change}`", *changes])
    return reporting.table(["Best validation loss, and its change", *rows, "Mean"], body)


def tables(rows: Rows) -> str:
    parts = [_same_base(rows, "constant"), _same_base(rows, "cosine"), _cost(rows)]
    parts += [_against_the_best(rows), _losses(rows)]
    if all(row["defaults"] for row in rows.values()):
        parts.append(_defaults(rows))
    return "\n\n".join(parts)


def plot(rows: Rows, path: Path) -> None:
    figure, panels = plt.subplots(
        1, len(rows), figsize=(3.3 * len(rows), 4), layout="constrained", squeeze=False
    )
    for panel, (workload, row) in zip(panels[0], rows.items(), strict=True):
        curves = {method: best_so_far(row, method) for method in _present(rows, PLOTTED)}
        epochs = np.arange(1, row["epochs"] * CHECKS_PER_EPOCH + 1) / CHECKS_PER_EPOCH
        for method, curve in curves.items():
            panel.plot(epochs, curve, "--" if method in BASELINES else "-", label=method)
        low, high = (f(curve[-1] for curve in curves.values()) for f in (min, max))
        panel.set(
            title=workload, xlabel="epochs", ylim=(low - (high - low) / 8, 2.2 * high - 1.2 * low)
        )
    panels[0, 0].set_ylabel("best test loss so far")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
    plt.close(figure)
