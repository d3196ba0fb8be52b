"""The evidence for our defaults: one setting changed at a time, on the validation split.

Each run is at its base's best constant rate, as for a user who wraps a tuned optimizer.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.convergence import tuning
from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.training import Trainer
from benchmarks.records import Records

SWEEPS: dict[str, dict[str, tuple[float, ...]]] = {
    "SGD, paper CT-AGD": {
        "min_curvature": (0.1, 0.3, 0.6),
        "newton_rate": (0.1, 0.5, 2.0),
        "quantile": (0.1, 0.5),
    },
    "AdamW, centroid Newton": {
        "newton_rate": (0.0, 1.0),
        "weight_power": (1.0, 2.0),
        "momentum": (0.0, 0.7, 0.9),
    },
    "AdamW, ema": {"decay": (0.99, 0.995, 0.998)},
}


def variations(method: str) -> Iterator[tuple[str, dict[str, float]]]:
    """The defaults first, each labelled by all its values."""
    parameters = inspect.signature(METHODS[method].wrap).parameters
    defaults = {name: parameters[name].default for name in SWEEPS[method]}
    changes = [{n: v} for n, values in SWEEPS[method].items() for v in values if v != defaults[n]]
    for change in [{}, *changes]:
        settings = defaults | change
        yield " ".join(f"{name}={value:g}" for name, value in settings.items()), settings


def complete(
    records: Records, trainer: Trainer, method: str, rate: float, on_run: Callable[[], Any]
) -> dict[str, float]:
    losses = {}
    for label, settings in variations(method):
        curve = tuning.recorded(records, trainer, {"rate": rate, **settings}, seed=0)
        losses[label] = tuning.best_loss(curve)
        on_run()
    return losses
