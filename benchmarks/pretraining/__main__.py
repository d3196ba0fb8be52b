"""Runs the pretraining benchmark. An interrupted run goes on from where it stopped."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import reporting
from benchmarks.pretraining import contest, report, workloads

RESNET_STEPS, RESNET_RATE = 400, 2e-2


def measure(size_name: str, text: Path | None, methods: Sequence[str], is_timed: bool) -> Any:
    size = workloads.SIZES[size_name]
    folder = reporting.RUNS / "pretraining" / f"{size_name}, {text.name if text else 'library'}"
    gpt = functools.partial(workloads.gpt, text=text)
    starts = {name: {"rate": size.rate} for name in methods}
    rows = {"GPT": contest.measure(gpt(size), size.horizon, starts, folder / "GPT", is_timed)}

    # These keep the momenta that were tuned above.
    starts = {name: rows["GPT"][name]["settings"] for name in contest.MAIN if name in methods}
    for field in tqdm(["width", "batch", "horizon"]):
        title = f"GPT, half the {field}"
        half = size._replace(**{field: getattr(size, field) // 2})
        rows[title] = contest.measure(gpt(half), half.horizon, starts, folder / title, is_timed)

    starts = {name: {"rate": RESNET_RATE} for name in methods}
    folder = folder.with_name("ResNet")
    rows["ResNet"] = contest.measure(workloads.resnet(), RESNET_STEPS, starts, folder, is_timed)
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=workloads.SIZES, default="mini")
    parser.add_argument("--text", type=Path, help="a file to train on, as bytes")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=contest.METHODS,
        metavar="METHOD",
        help="train these, and time nothing, as when several processes share the work",
    )
    options = parser.parse_args(arguments)
    methods = options.only or tuple(contest.METHODS)
    rows = measure(options.size, options.text, methods, is_timed=not options.only)
    if options.only:
        return
    if options.size != parser.get_default("size") or options.text:  # The manual shows the default.
        print(report.tables(rows))
        return
    reporting.save("pretraining", rows)
    reporting.publish("pretraining", report.tables(rows))
    report.plot(rows, reporting.PLOTS / "pretraining.png")


if __name__ == "__main__":
    main()
