"""Runs the convergence benchmark. An interrupted run goes on from where it stopped."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import reporting
from benchmarks.convergence import defaults, report, tuning, workloads
from benchmarks.convergence.methods import METHODS, trainer
from benchmarks.records import Records

QUICK_METHODS = ("AdamW, constant", "AdamW, cosine", "AdamW, centroid Newton")


def measure(
    workload: workloads.Workload,
    record: Callable[[str], Records],
    methods: Sequence[str],
    sweeps: Sequence[str],
    on_run: Callable[[], Any],
) -> dict[str, Any]:
    trainers = {method: trainer(workload, METHODS[method]) for method in methods}
    results, swept = {}, {}
    for method in methods:
        first_rate = workload.first_rates[METHODS[method].base]
        results[method] = tuning.complete(record(method), trainers[method], first_rate, on_run)
    for method in sweeps:
        rate = results[f"{METHODS[method].base}, constant"]["rate"]
        swept[method] = defaults.complete(record(method), trainers[method], method, rate, on_run)
    return {
        "epochs": workload.epochs,
        "steps_per_epoch": workload.steps_per_epoch,
        "methods": results,
        "defaults": swept,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny data and three methods")
    parser.add_argument(
        "--runs",
        type=Path,
        default=reporting.RUNS,
        help="the folder of finished runs; delete it after changing a method or a workload",
    )
    options = parser.parse_args(arguments)
    chosen, methods, sweeps = (
        (workloads.QUICK, QUICK_METHODS, ())
        if options.quick
        else (workloads.FULL, tuple(METHODS), tuple(defaults.SWEEPS))
    )
    folder = options.runs / ("quick" if options.quick else "full")
    folder.mkdir(parents=True, exist_ok=True)

    runs = len(methods) * (tuning.TRIALS + len(tuning.SEEDS))
    runs += sum(len(list(defaults.variations(method))) for method in sweeps)
    rows = {}
    with tqdm(total=len(chosen) * runs, unit="run") as progress:
        for name, make in chosen.items():
            progress.set_description(name)

            def record(label: str, name: str = name) -> Records:
                return Records(folder / f"{name}, {label}.json")

            rows[name] = measure(make(), record, methods, sweeps, progress.update)

    if options.quick:
        print(report.tables(rows))
    else:
        reporting.save("convergence", rows)
        reporting.publish("convergence", report.tables(rows))
    report.plot(rows, (folder if options.quick else reporting.PLOTS) / "convergence.png")


if __name__ == "__main__":
    main()
