"""The tables and the plot, from saved results: `rows[workload][method]`."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import reporting
from benchmarks.steps_to_loss.methods import ABLATION, AVERAGED, BASELINES, EIGENTUNE

Result = Mapping[str, Any]
Rows = Mapping[str, Mapping[str, Result]]


class Gain(NamedTuple):
    factor: float
    bound: str  # "over " or "under ", if the target lies outside of the horizons that were run.

    def __str__(self) -> str:
        return f"{self.bound}{self.factor:.2f}×"


def mean_losses(result: Result) -> np.ndarray:
    """A run that diverged has an infinite loss."""
    return np.nan_to_num(np.array(result["test"], float), nan=np.inf).mean(0)


def gain(steps: list[int], losses: np.ndarray, target: float, baseline_steps: float) -> Gain:
    """The baseline's steps over ours to first reach `target`, interpolated in their logarithm."""
    (reached,) = np.nonzero(losses <= target)
    if not len(reached):
        return Gain(baseline_steps / steps[-1], "under ")
    if not (place := reached[0]):
        return Gain(baseline_steps / steps[0], "over ")
    pair = slice(place - 1, place + 1)
    return Gain(baseline_steps / np.exp(np.interp(-target, -losses[pair], np.log(steps[pair]))), "")


def gain_over(ours: Result, theirs: Result, place: int = 0) -> Gain:
    target, steps = mean_losses(theirs)[place], theirs["steps"][place]
    return gain(ours["steps"], mean_losses(ours), target, steps)


def tables(rows: Rows) -> str:
    def gains(ours: str, theirs: str, place: int = 0) -> list[str]:
        found = [gain_over(row[ours], row[theirs], place) for row in rows.values()]
        bounds = {each.bound for each in found} - {""}
        bound = "about " if len(bounds) > 1 else "".join(bounds)
        return [
            *map(str, found),
            str(Gain(statistics.geometric_mean(g.factor for g in found), bound)),
        ]

    def loss(result: Result, place: int) -> str:
        seeds = np.array(result["test"], float)[:, place]
        return f"{seeds.mean():.3f} ± {seeds.std(ddof=1):.3f}"

    def settings(result: Result) -> str:
        return ", ".join(f"{value:g}" for _, value in sorted(result["settings"].items()))

    comparisons = [[f"{EIGENTUNE} / {name}", *gains(EIGENTUNE, name)] for name in BASELINES]
    comparisons.append([f"{AVERAGED} / AdamW", *gains(AVERAGED, "AdamW")])
    comparisons.append([f"{EIGENTUNE} / itself with no curvature", *gains(EIGENTUNE, ABLATION, 1)])
    first = next(iter(rows.values()))
    losses = [[name, *(loss(row[name], -1) for row in rows.values())] for name in first]
    losses += [
        [f"{name}, half the steps", *(loss(row[name], 1) for row in rows.values())]
        for name in (EIGENTUNE, ABLATION)
    ]
    tuned = [
        [
            f"{name}: {', '.join(sorted(result['settings']))}",
            *(settings(r[name]) for r in rows.values()),
        ]
        for name, result in first.items()
    ]
    return "\n\n".join(
        [
            reporting.table(["Fewer steps", *rows, "Geometric mean"], comparisons),
            reporting.table(["Test loss at the horizon", *rows], losses),
            reporting.table(["Tuned settings", *rows], tuned),
        ]
    )


def plot(rows: Rows, path: Path) -> None:
    figure, panels = plt.subplots(
        1, len(rows), figsize=(2.7 * len(rows), 3.4), layout="constrained", squeeze=False
    )
    for panel, (workload, row) in zip(panels[0], rows.items(), strict=True):
        ours = row[EIGENTUNE]
        panel.plot(ours["steps"], mean_losses(ours), "o-", color="black", label=EIGENTUNE)
        for color, name in enumerate(BASELINES):
            style = {"color": f"C{color}"}
            panel.plot(row[name]["steps"], mean_losses(row[name]), "s", label=name, **style)
            panel.axhline(mean_losses(row[name])[0], linestyle=":", **style)
        panel.set(title=workload, xlabel="steps in the run", xticks=ours["steps"])
    panels[0, 0].set_ylabel("final test loss")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
    plt.close(figure)
