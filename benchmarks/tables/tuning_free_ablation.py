"""The default `adaptive_vr` with one part taken out at a time."""

from itertools import product
from typing import Any

from benchmarks import reporting
from benchmarks.harness.gain import score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import ablated
from ctagd_optax.variance_reduction import distance, practical, trial

PATCHES: dict[str, Any] = {
    "whole": None,
    "no STORM": (trial, "FIRST_TRIAL", 2**30),
    "no momentum": (practical, "BETA", 1.0),
    "no averaging": (practical, "AVERAGING", (0.0, 1e9, 1.0)),
    "no outer momentum": (practical, "AVERAGING", practical.PLAIN_AVERAGING),
    "no inverse-root decay": (practical, "SLOWING", 1e12),
    "no final decay": (practical, "DECAYING", 1e-9),
    "no quick start": (distance, "QUICK_START", 0.0),
}
RUNS = {
    "log-rates": ("log-rates", 0),
    "noisy Rosenbrock": ("noisy Rosenbrock", 0),
    "Fashion-MNIST, logistic": ("Fashion-MNIST, logistic", 0),
    "ratings, 200 steps": ("ratings", 200),
}
CELLS = list(product(RUNS, PATCHES))


def measure(case: str, variant: str) -> Any:
    workload, steps = RUNS[case]
    trainer = Trainer(workload, "adaptive_vr", steps, lanes=3)
    return ablated(trainer, {"rate": 1.0}, variant, PATCHES[variant])


def tables(rows: Any) -> str:
    return reporting.grid("Loss", rows, lambda w, v: score(rows[w][v], ".3g"))
