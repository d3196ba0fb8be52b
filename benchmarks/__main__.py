"""Measures tables of the manual, and rewrites them. An interrupted run goes on where it stopped."""

import argparse
import functools
import importlib
import multiprocessing
import pkgutil
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import reporting, tables

NAMES = [module.name for module in pkgutil.iter_modules(tables.__path__)]


def table_named(name: str) -> Any:
    return importlib.import_module(f"benchmarks.tables.{name}")


def _measure(name: str, cell: tuple[str, str]) -> Any:
    jax.clear_caches()  # Each program holds many memory maps, and a process can run out of them.
    return table_named(name).measure(*cell)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=NAMES)
    parser.add_argument(
        "--only", default="", help="a pattern for 'workload/method'; saves no table"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes, for tables that time nothing"
    )
    options = parser.parse_args(arguments)
    for name in options.tables:
        table = table_named(name)
        cells = [cell for cell in table.CELLS if re.search(options.only, "/".join(cell))]
        if not cells:
            parser.error(f"No 'workload/method' of {name} matches {options.only!r}.")
        rows: dict[str, Any] = {workload: {} for workload, _ in cells}
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            is_alone = options.jobs == 1 or getattr(table, "IS_TIMED", False)
            results = (map if is_alone else pool.map)(functools.partial(_measure, name), cells)
            for (workload, method), result in zip(
                tqdm(cells, name, disable=None), results, strict=True
            ):
                rows[workload][method] = result
                if options.only:
                    print(f"{workload}/{method}: {result}", flush=True)
        if not options.only:
            reporting.save(name, rows)
            reporting.publish(name, table.tables(rows))
            if hasattr(table, "plot"):
                table.plot(rows).savefig(reporting.PLOTS / f"{name}.png", dpi=110)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # So that a CPU has a mesh too.
    main()
