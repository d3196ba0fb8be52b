"""The evidence for our defaults: one setting changed at a time, on the validation split.

Each run is at its base's best constant rate, as for a user who wraps a tuned optimizer.
"""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.convergence import tuning
from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.training import Trainer

_BOLDER: dict[str, tuple[float, ...]] = {"min_curvature": (0.1, 0.3), "newton_rate": (0.5, 2.0)}
SWEEPS: dict[str, dict[str, tuple[float, ...]]] = {
    "SGD, paper CT-AGD": {
        "min_curvature": (0.1, 0.3, 0.6),
        "newton_rate": (0.1, 0.5, 2.0),
        "quantile": (0.1, 0.5),
    },
    "SGD, practical CT-AGD": _BOLDER,
    "AdamW, practical CT-AGD": _BOLDER,
    "AdamW, centroid Newton": {
        "newton_rate": (0.0, 1.0),
        "weight_power": (0.0, 2.0),
        "momentum": (0.0, 0.6, 0.8, 1.0),
    },
}


def variations(method: str) -> Iterator[tuple[str, dict[str, float]]]:
    """The defaults first, each labelled by all its values, so that a record cannot go stale."""
    parameters = inspect.signature(METHODS[method].wrap).parameters
    defaults = {name: parameters[name].default for name in SWEEPS[method]}
    changes = [{n: v} for n, values in SWEEPS[method].items() for v in values if v != defaults[n]]
    for change in [{}, *changes]:
        settings = defaults | change
        yield " ".join(f"{name}={value:g}" for name, value in settings.items()), settings


def complete(
    path: Path, trainer: Trainer, method: str, rate: float, on_run: Callable[[], Any]
) -> dict[str, float]:
    """Makes the runs that the record at `path` lacks, and saves it after each."""
    record, validation = tuning.load(path), trainer.workload.splits.validation
    for label, settings in variations(method):
        if label not in record:
            record[label] = trainer.losses({"rate": rate, **settings}, 0, validation)
            tuning.save(path, record)
        on_run()
    return {label: tuning.best_loss(record[label]) for label, _ in variations(method)}
