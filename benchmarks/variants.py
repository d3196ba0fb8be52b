"""The practical variants against the published ones, which get twice the gradients."""

from itertools import product
from typing import Any

from tqdm import tqdm

from benchmarks import data, reporting, runs
from benchmarks.classifiers import classifier
from benchmarks.oracles import KINDS, Oracle

BUDGET = 5117  # Algorithm 2 reports at exactly this gradient, which favours the paper's variant.


def tables(rows: list[dict[str, Any]]) -> str:
    return reporting.table(
        [
            "Problem",
            "Samples",
            "Method",
            f"Paper, {BUDGET:,} gradients",
            f"Practical, {BUDGET // 2:,}",
        ],
        [
            [row["problem"], row["samples"], f"`{row['method']}`"]
            + [f"{row[variant]:.2g}" for variant in ("paper", "practical")]
            for row in rows
        ],
    )


if __name__ == "__main__":
    problems: dict[str, tuple[runs.Problem, int]] = {kind: (Oracle(kind), 64) for kind in KINDS}
    problems["Fashion-MNIST logistic"] = classifier(data.fashion_mnist(), hidden=(), batch=32), 4
    rows = []
    cases = product(problems, ("shared", "fresh"), runs.METHODS)
    for name, samples, method in tqdm(
        [case for case in cases if case[:2] != ("noiseless", "fresh")]
    ):
        row: dict[str, Any] = {"problem": name, "samples": samples, "method": method}
        problem, keys = problems[name]
        for variant, budget in (("paper", BUDGET), ("practical", BUDGET // 2)):
            found = runs.scores(
                problem, runs.ours(method, variant), budget, keys, shared=samples == "shared"
            )
            row[variant] = float(found["gradient_norm"].mean())
        rows.append(row)
    reporting.save("variants", rows)
    reporting.publish("variants", tables(rows))
