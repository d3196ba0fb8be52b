"""Tests and times the package on whatever accelerator is present, and writes the tables."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from benchmarks import reporting
from benchmarks.pretraining import contest, workloads
from benchmarks.pretraining import report as pretraining_report
from benchmarks.step_cost import cases, methods, report

TESTS = [
    "tests/conformance/test_jax.py::test_one_compilation_with_donation_and_strict_promotion",
    "tests/conformance/test_saved_states.py::test_a_state_of_the_newest_format_resumes_to_the_same_end",
    "tests/eigenbasis/test_bad_gradients.py",
]


def run_tests() -> str:
    """In a process of their own, before this one takes the device."""
    exact = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    command = [sys.executable, "-m", "pytest", "-q", "--core", "--tb=line", *TESTS]
    done = subprocess.run(command, cwd=reporting.ROOT, env=exact, capture_output=True, text=True)
    return f"```text\n{done.stdout}{done.stderr if done.returncode else ''}```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=reporting.RESULTS, help="the tables' folder")
    folder = parser.parse_args().out
    parts = [run_tests()]

    on_cpu = jax.default_backend() == "cpu"
    layers, width, vocabulary = (2, 64, 512) if on_cpu else (12, 768, 50_257)
    costs = cases.by_transformer(
        layers, width, vocabulary, chosen=methods.DEFAULTS | methods.MATRIX
    )
    parts.append(report.of_tree(f"transformer, {layers} layers of width {width}", costs))
    waits = ([method, f"{row['host']:.0%}"] for method, row in costs.items())
    parts.append(reporting.table(["", "Share of an update for which the host waits"], waits))

    name = "tiny" if on_cpu else "small"
    size = workloads.SIZES[name]._replace(horizon=40 if on_cpu else 200)
    tuned = reporting.load("pretraining")["rows"]["GPT"]  # For the momenta.
    starts = {method: tuned[method]["settings"] | {"rate": size.rate} for method in contest.MAIN}
    with tempfile.TemporaryDirectory() as runs:
        row = contest.measure(workloads.gpt(size), size.horizon, starts, Path(runs), is_timed=True)
    parts.append(pretraining_report.tables({f"GPT, {name}, {size.horizon} steps": row}))

    device = jax.devices()[0].device_kind
    text = "\n\n".join([f"# {reporting.machine()}", *parts]) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"device-{re.sub(r'[^a-z0-9]+', '-', device.lower())}.md").write_text(text, "utf-8")
    print(text)


if __name__ == "__main__":
    main()
