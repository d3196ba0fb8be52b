"""CT-AGD's claim on its own terms: epochs to the same accuracy, its unstated settings tuned."""

import dataclasses
from typing import Any

import numpy as np
import optax
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import reporting
from benchmarks.convergence import methods, tuning, workloads
from benchmarks.convergence.report import paired_gain
from benchmarks.records import Records

MOMENTA: dict[str, tuple[float, ...]] = {"momentum": (0.9, 0.0)}
BASELINE, PAPER = "SGD, constant", "paper CT-AGD"
CHOICES: dict[str, dict[str, tuple[float, ...]]] = {
    BASELINE: MOMENTA,
    "SGD, cosine": MOMENTA,
    PAPER: {
        "min_curvature": (0.3, 0.1, 0.6),
        "newton_rate": (0.5, 0.1, 2.0),
        "quantile": (0.1, 0.5),
        **MOMENTA,
    },
}


class Contestant(methods.Method):
    def optimizer(self, clock: methods.Clock, rate: Any, **settings: Any) -> methods.Optimizer:
        # `momentum` keeps the steps' size in the long run, so that one rate suits both values.
        momentum = settings.pop("momentum")
        sgd = optax.sgd(self.schedule(10 * (1 - momentum) * rate, clock), momentum)
        if settings:
            sgd = co.curvature_tuned(sgd, clock.steps_per_epoch, variant="paper", **settings)
        return optax.chain(optax.add_decayed_weights(methods.L2), sgd)


def measure(workload: workloads.Workload, name: str, records: Records) -> dict[str, Any]:
    schedule = methods.cosine if "cosine" in name else methods.constant
    trainer = methods.trainer(workload, Contestant("SGD", schedule))
    _, best = tuning.search(
        lambda settings: tuning.best_loss(tuning.recorded(records, trainer, settings, 0)),
        workload.first_rates["SGD"],
        CHOICES[name],
    )[0]
    errors = [tuning.recorded(records, trainer, best, seed) for seed in tuning.SEEDS]
    return {"settings": best, "test": errors}


def tables(rows: dict[str, dict[str, Any]]) -> str:
    def errors(row: dict[str, Any], name: str) -> np.ndarray:
        return np.fmin.accumulate(np.array(row[name]["test"], float), axis=1)

    def cell(row: dict[str, Any], name: str) -> str:
        best = 100 * (1 - errors(row, name)[:, -1])
        gain = paired_gain(errors(row, name), errors(row, BASELINE))
        return f"{best.mean():.1f} ± {best.std(ddof=1):.1f}% / {gain}"

    return reporting.table(
        ["Best test accuracy / fewer epochs to constant SGD's", *rows],
        ([name, *(cell(row, name) for row in rows.values())] for name in CHOICES),
    )


if __name__ == "__main__":
    rows = {}
    for title in ("MLP", "CNN"):
        workload = dataclasses.replace(
            workloads.FULL[title](), held_out_error=lambda logits, y: logits.argmax(-1) != y
        )
        rows[title] = {
            name: measure(workload, name, Records(reporting.RUNS / "accuracy" / f"{title}, {name}"))
            for name in tqdm(CHOICES, title)
        }
    reporting.save("accuracy", rows)
    reporting.publish("accuracy", tables(rows))
