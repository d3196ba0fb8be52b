"""Runs the pretraining benchmark. An interrupted run goes on from where it stopped."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from benchmarks import reporting
from benchmarks.pretraining import contest, report, workloads


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=workloads.SIZES, default="tiny")
    parser.add_argument("--text", type=Path, help="a file to train on, as bytes")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="train these, and time nothing")
    options = parser.parse_args(arguments)
    size = workloads.SIZES[options.size]
    sizes = {
        "GPT": size,
        "GPT, half the width": size._replace(width=size.width // 2),
        "GPT, half the batch": size._replace(batch=size.batch // 2),
        "GPT, half the horizon": size._replace(horizon=size.horizon // 2),
    }
    cases = {
        title: (functools.partial(workloads.gpt, each, options.text), each.horizon, each.rate)
        for title, each in sizes.items()
    } | {"ResNet": (functools.partial(workloads.resnet), 200, 4e-2)}

    rows = {}
    for title in tqdm(options.only or cases):
        make, horizon, rate = cases[title]
        names = contest.MAIN if "," in title else tuple(contest.METHODS)
        text = options.text.name if options.text else "library"
        folder = reporting.RUNS / "pretraining" / f"{options.size}, {text}" / title
        rows[title] = contest.measure(make(), horizon, rate, names, folder, not options.only)
    if options.only:
        return
    if options.size != "tiny" or options.text:  # The manual shows the default.
        print(report.tables(rows))
        return
    reporting.save("pretraining", rows)
    reporting.publish("pretraining", report.tables(rows))
    report.plot(rows, reporting.PLOTS / "pretraining.png")


if __name__ == "__main__":
    main()
