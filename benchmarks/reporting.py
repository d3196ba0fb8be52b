"""Saving results, and showing them in the manual."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from tabulate import tabulate

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PLOTS = ROOT / "docs" / "plots"


def machine() -> str:
    device = jax.devices()[0]
    cpu = f"{os.cpu_count()} {platform.machine()} CPU cores"
    hardware = cpu if device.platform == "cpu" else device.device_kind
    return f"{hardware}, jax {jax.__version__}, optax {optax.__version__}"


def runs() -> Path:
    """This machine's finished runs. Delete a method's after changing it."""
    return Path(os.environ.get("CTAGD_RUNS", ROOT / ".runs")) / machine()


def save(name: str, rows: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine(), "rows": rows}, indent=1)
    # A curve stays on one line.
    text = re.sub(r"\[[^][{}\"]*\]", lambda numbers: "".join(numbers[0].split()), text)
    (RESULTS / f"{name}.json").write_text(text + "\n")


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def grid(title: str, rows: Mapping[str, Any], cell: Callable[[str, str], Any]) -> str:
    """A line for each method and a column for each workload, from `cell(workload, method)`."""
    methods = dict.fromkeys(method for row in rows.values() for method in row)
    body = ([m, *(cell(w, m) if m in row else "" for w, row in rows.items())] for m in methods)
    return table([title, *rows], body)


def page_of(name: str) -> Path:
    """The page of the manual that has the markers of the benchmark `name`."""
    for page in (ROOT / "docs").glob("*.md"):
        if f"<!-- {name} -->" in page.read_text("utf-8"):
            return page
    raise ValueError(f"No page in docs/ has the markers <!-- {name} --> and <!-- /{name} -->.")


def with_section(name: str, tables: str) -> str:
    """The text of that page, with `tables` between the markers."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    section = f"{start}\n\n{tables}\n\nMeasured on {load(name)['machine']}.\n\n{end}"
    return re.sub(
        f"{start}.*{end}", lambda _: section, page_of(name).read_text("utf-8"), flags=re.S
    )


def publish(name: str, tables: str) -> None:
    print(tables)
    page_of(name).write_text(with_section(name, tables), "utf-8")
