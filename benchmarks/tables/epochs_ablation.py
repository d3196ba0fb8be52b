"""What the default CT-AGD's averaging, factor and Newton step each give, at its base's rate."""

from itertools import product
from typing import Any

from benchmarks import reporting
from benchmarks.harness.gain import score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested
from benchmarks.tables import epochs

VARIANTS = {
    "the base alone": "SGD",
    "averaging": "SGD, averaged",
    "averaging and the factor": "SGD, CT-AGD, no Newton step",
    "averaging and the Newton step": "SGD, centroid Newton",
    "all three": "SGD, CT-AGD",
}
QUADRATICS = ("diagonal quadratic", "noisy diagonal quadratic")
QUADRATIC_SETTINGS = {"rate": 0.01, "final": 1.0, "weight_decay": 0.0}
CELLS = list(product([*QUADRATICS, "least squares", epochs.TOO_LOW, "autoencoder"], VARIANTS))


def measure(workload: str, variant: str) -> Any:
    method = VARIANTS[variant]
    if workload in QUADRATICS:
        return tested(Trainer(workload, method, lanes=3), QUADRATIC_SETTINGS)
    return tested(epochs.trainer_of(workload, method), epochs.measure(workload, "SGD")["settings"])


def tables(rows: Any) -> str:
    return reporting.grid("Best loss", rows, lambda w, v: score(rows[w][v], ".3g"))
