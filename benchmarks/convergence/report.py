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
PLOTTED = (
    "AdamW, constant",
    "AdamW, cosine",
    "AdamW, ema",
    "AdamW, schedule-free",
    "Muon, cosine",
    "AdamW, centroid Newton",
    "Muon, centroid Newton",
)


def best_so_far(row: Row, method: str) -> np.ndarray:
    """Per seed and check, the best test loss yet."""
    return np.fmin.accumulate(np.array(row["methods"][method]["test"], float), axis=1)


class Gain(NamedTuple):
    factor: float  # With a miss, an upper bound: as if the whole horizon had been enough.
    missed: float  # The share of the seeds.

    def __str__(self) -> str:
        return "miss" if self.missed == 1 else "under " * (self.missed > 0) + f"{self.factor:.2f}×"


def paired_gain(ours: np.ndarray, theirs: np.ndarray) -> Gain:
    """Seed by seed, the checks that the baseline takes to its best, over ours to match that."""
    target = theirs[:, -1:]
    reached = ours <= target
    needed = np.where(reached.any(1), reached.argmax(1) + 1, ours.shape[1])
    factors = ((theirs <= target).argmax(1) + 1) / needed
    return Gain(statistics.geometric_mean(factors), float(1 - reached.any(1).mean()))


def gain(row: Row, method: str, baseline: str) -> Gain:
    return paired_gain(best_so_far(row, method), best_so_far(row, baseline))


def _gain_cells(gains: list[Gain]) -> list[str]:
    mean = statistics.geometric_mean(g.factor for g in gains)
    return [*map(str, gains), str(Gain(mean, statistics.mean(g.missed for g in gains)))]


def _present(rows: Rows, methods: Iterable[str]) -> list[str]:
    return [m for m in methods if all(m in row["methods"] for row in rows.values())]


def _same_base(rows: Rows) -> str:
    def cells(method: str) -> list[str]:
        baseline = f"{METHODS[method].base}, constant"
        return [method, *_gain_cells([gain(row, method, baseline) for row in rows.values()])]

    is_plain = (", constant", ", cosine")
    methods = [m for m in _present(rows, METHODS) if not m.endswith(is_plain)]
    return reporting.table(
        ["Fewer epochs than its base at a constant rate", *rows, "Geometric mean"],
        map(cells, methods),
    )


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
    parts = [_same_base(rows), _losses(rows)]
    if all(row["defaults"] for row in rows.values()):
        parts.append(_defaults(rows))
    return "\n\n".join(parts)


def plot(rows: Rows, path: Path) -> None:
    figure, panels = plt.subplots(
        1, len(rows), figsize=(3.3 * len(rows), 4), layout="constrained", squeeze=False
    )
    for panel, (workload, row) in zip(panels[0], rows.items(), strict=True):
        curves = {method: best_so_far(row, method).mean(0) for method in _present(rows, PLOTTED)}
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
