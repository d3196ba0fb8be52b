"""The tables and the plot, from saved results."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import reporting
from benchmarks.step_cost import cases
from benchmarks.step_cost.cases import Results
from benchmarks.step_cost.interfaces import INTERFACES
from benchmarks.step_cost.methods import ADAM, DEFAULTS

Rows = Mapping[str, Results]
OURS = [name for name in DEFAULTS if name != ADAM]


def _main(results: Results) -> str:
    def cells(name: str) -> list[str]:
        row, unit = results[name], results[ADAM]["mean"]
        ratios = row["mean"] / unit, row["slowest"] / unit, row["mean"] / row["floor"]
        copies = f"{row['temporary']:.2f}", f"{row['state']:.0f}"
        return [name, *(f"{x:.1f}×" for x in ratios), *copies]

    columns = ["Mean", "Slowest", "Over its floor", "Temporary copies", "State copies"]
    return reporting.table(["10 million parameters", *columns], map(cells, results))


def _over_adam(rows: Rows, title: str, names: Iterable[str], key: str, digits: int = 1) -> str:
    def cells(name: str) -> list[str]:
        unit = rows[name][ADAM][key]
        ratios = (f"{rows[name][method][key] / unit:.{digits}f}×" for method in OURS)
        return [name, f"{unit:.2g} s" if key == "compile" else f"{1e3 * unit:.3g} ms", *ratios]

    return reporting.table([title, "Adam", *OURS], map(cells, names))


def tables(rows: Rows) -> str:
    loops, quantile = rows["minimize against scan"], rows["quantile"]
    compiled = [cases.MAIN_SIZE, *(name for name in cases.TREES if "leaves" in name)]
    speed_up = quantile["sorting"]["mean"] / quantile["counting"]["mean"]
    parts = [
        _main(rows[cases.MAIN_SIZE]),
        _over_adam(rows, "An update, by size", cases.SIZES | cases.TREES, "mean"),
        _over_adam(rows, "An update, by interface", INTERFACES, "mean"),
        _over_adam(rows, "A whole training step", cases.WHOLE_STEPS, "mean", digits=2),
        _over_adam(rows, "Tracing and compiling", compiled, "compile"),
        reporting.table(
            ["", *loops],
            [
                [
                    "`minimize` / `scan`",
                    *(f"{t['minimize'] / t['scan']:.2f}×" for t in loops.values()),
                ]
            ],
        ),
        f"CT-AGD's quantile is {speed_up:.0f} times faster than `jnp.quantile`.",
    ]
    return "\n\n".join(parts)


def plot(rows: Rows, path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    results = [rows[name] for name in cases.SIZES]
    sizes = [result[ADAM]["parameters"] for result in results]
    for method in DEFAULTS:
        panels[0].plot(sizes, [r[method]["mean"] / r[ADAM]["mean"] for r in results], "o-")
        floors = [r[method]["mean"] / r[method]["floor"] for r in results]
        panels[1].plot(sizes, floors, "o-", label=method)
    for panel, title in zip(panels, ("over Adam's", "over its own memory floor"), strict=True):
        panel.set(xscale="log", xlabel="parameters", title=f"Time of an update, {title}")
        panel.set_ylim(bottom=0)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)
    plt.close(figure)
