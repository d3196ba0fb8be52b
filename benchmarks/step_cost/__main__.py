"""Runs the step benchmark on the default backend, then prints its tables."""

import argparse

import jax
from tqdm import tqdm

from benchmarks import reporting
from benchmarks.step_cost import cases, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=cases.CASES,
        metavar="CASE",
        help="measure these rows again, and keep the saved others",
    )
    only = parser.parse_args().only
    jax.config.update("jax_num_cpu_devices", 2)  # So that a CPU has a mesh too.
    rows = reporting.load("step_cost")["rows"] if only else {}
    for name in (progress := tqdm(only or cases.CASES)):
        progress.set_description(name)
        rows[name] = cases.CASES[name]()
        jax.clear_caches()
    reporting.save("step_cost", rows)
    reporting.publish("step_cost", report.tables(rows))


if __name__ == "__main__":
    main()
