"""Runs the benchmark of steps to a loss. An interrupted run goes on from where it stopped."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from benchmarks import data, reporting
from benchmarks.convergence import workloads
from benchmarks.records import Records
from benchmarks.steps_to_loss import protocol, report
from benchmarks.steps_to_loss.methods import METHODS

# Each with the baselines' horizon.
FULL: dict[str, tuple[Callable[[], workloads.Workload], int]] = {
    "MLP": (workloads.FULL["MLP"], 1600),
    "CNN": (workloads.FULL["CNN"], 1600),
    "autoencoder": (lambda: workloads.autoencoder(data.fashion_mnist()), 1600),
    "transformer": (workloads.FULL["transformer"], 1600),
    "larger transformer": (
        lambda: workloads.transformer(data.tiny_shakespeare(), width=96, heads=3, expansion=4),
        800,
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=FULL, default=list(FULL))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument(
        "--runs",
        type=Path,
        default=reporting.RUNS / "steps_to_loss",
        help="the folder of finished runs; delete it after changing a method or a workload",
    )
    options = parser.parse_args(arguments)
    rows = {}
    for name in options.workloads:
        make, horizon = FULL[name]
        workload = make()
        rows[name] = {
            method: protocol.measure(
                method, workload, horizon, Records(options.runs / f"{name}, {method}")
            )
            for method in tqdm(options.methods, name)
        }
    if (options.workloads, options.methods) == (list(FULL), list(METHODS)):
        reporting.save("steps_to_loss", rows)
        reporting.publish("steps_to_loss", report.tables(rows))
        report.plot(rows, reporting.PLOTS / "steps_to_loss.png")


if __name__ == "__main__":
    main()
