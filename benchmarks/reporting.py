"""Saving results, and showing them in the manual."""

import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from tabulate import tabulate

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
MANUAL = ROOT / "docs" / "benchmarks.md"
PLOTS = ROOT / "docs" / "plots"


def machine() -> str:
    device = jax.devices()[0]
    cpu = f"{os.cpu_count()} {platform.machine()} CPU cores"
    hardware = cpu if device.platform == "cpu" else device.device_kind
    return f"{hardware}, jax {jax.__version__}, optax {optax.__version__}"


def save(name: str, rows: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine(), "rows": rows}, indent=1)
    (RESULTS / f"{name}.json").write_text(text + "\n")


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def with_section(manual: str, name: str, tables: str) -> str:
    """Puts `tables` between the manual's two markers for the benchmark `name`."""
    section = f"{tables}\n\nMeasured on {load(name)['machine']}."
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    text, found = re.subn(
        f"{start}.*{end}", lambda _: f"{start}\n{section}\n{end}", manual, flags=re.S
    )
    if not found:
        raise ValueError(f"{MANUAL} lacks the markers {start} and {end}.")
    return text


def publish(name: str, tables: str) -> None:
    print(tables)
    MANUAL.write_text(with_section(MANUAL.read_text("utf-8"), name, tables), "utf-8")
