"""Tests and times the package on whatever accelerator is present, at its default precision."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks import reporting
from benchmarks.cost import trees
from benchmarks.tables import cost, scaling, seconds, steps
from benchmarks.workloads import GPTS

TESTS = [
    "tests/conformance/test_jax.py::test_one_compilation_with_donation_and_strict_promotion",
    "tests/conformance/test_saved_states.py::test_a_state_of_the_newest_format_resumes_to_the_same_end",
    "tests/eigenbasis/test_bad_gradients.py",
]


def run_tests() -> str:
    """In a process of their own, before this one takes the device."""
    command = [sys.executable, "-m", "pytest", "-q", "--core", "--tb=line", *TESTS]
    done = subprocess.run(command, cwd=reporting.ROOT, capture_output=True, text=True)
    return f"```text\n{done.stdout}{done.stderr if done.returncode else ''}```"


def parts(tree: str, workloads: list[str]) -> Iterator[str]:
    yield run_tests()
    yield cost.of_tree(tree, cost.on_tree(tree, trees.MATRIX))
    for workload in workloads:
        row = {method: scaling.measure(workload, method, lanes=1) for method in trees.MATRIX}
        yield steps.gains({workload: row})
        yield seconds.tables({workload: {"all": seconds.timings(workload, row)}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=reporting.RESULTS, help="the tables' folder")
    parser.add_argument("--tree", default="GPT-2 small", choices=trees.TREES)
    parser.add_argument("--workloads", nargs="*", default=list(GPTS))
    options, done = parser.parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    for part in parts(options.tree, options.workloads):  # So an interrupted run keeps its tables.
        print(part, flush=True)
        done.append(part)
        if len(done) > 1:
            name = re.sub(r"[^a-z0-9]+", "-", jax.devices()[0].device_kind.lower())
            text = "\n\n".join([f"# {reporting.machine()}", *done]) + "\n"
            (options.out / f"device-{name}.md").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
