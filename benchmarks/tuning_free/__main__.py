"""Runs the tuning-free benchmark. An interrupted run goes on from where it stopped."""

import functools

import jax
from tqdm import tqdm

from benchmarks import reporting
from benchmarks.records import Records
from benchmarks.tuning_free import contest, report
from benchmarks.tuning_free.problems import PROBLEMS

if __name__ == "__main__":
    rows: dict[str, dict[str, float]] = {name: {} for name in PROBLEMS}
    for name, make in tqdm(PROBLEMS.items()):
        for side in (contest.rivals, contest.ours):
            records = Records(reporting.RUNS / "tuning_free" / side.__name__)
            rows[name] |= records.get(name, functools.partial(side, make()))
        jax.clear_caches()
    reporting.save("tuning_free", rows)
    reporting.publish("tuning_free", report.tables(rows))
