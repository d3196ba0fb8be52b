"""The protocol: a search for the rate on the validation split, then new seeds on the test split."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.convergence.training import Curve, Trainer

TRIALS = 6
SEEDS = (1, 2, 3)  # Tuning uses seed 0.
STRIDE = 3.0


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, record: Mapping[str, Any]) -> None:
    """An interrupted write leaves the earlier record whole."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record))
    partial.replace(path)


def best_loss(curve: Curve) -> float:
    return min((loss for loss in curve if loss is not None), default=math.inf)


def next_rate(losses: Mapping[float, float], first: float) -> float:
    """Walks until the best rate has a worse one on each side, then halves its wider gap."""
    if not losses:
        return first
    rates = sorted(losses)
    place = rates.index(min(rates, key=losses.__getitem__))
    if place == 0:
        return rates[0] / STRIDE
    if place == len(rates) - 1:
        return rates[-1] * STRIDE
    best, neighbours = rates[place], (rates[place - 1], rates[place + 1])
    other = max(neighbours, key=lambda r: (round(abs(math.log(r / best)), 1), -losses[r]))
    return math.sqrt(best * other)


def complete(
    path: Path, trainer: Trainer, first_rate: float, on_run: Callable[[], Any]
) -> dict[str, Any]:
    """Makes the runs that the record at `path` lacks, and saves it after each."""
    record = load(path) or {"trials": [], "test": []}
    splits = trainer.workload.splits

    for trial in range(TRIALS):
        if trial == len(record["trials"]):
            rate = float(f"{next_rate(validation_losses(record), first_rate):.3g}")
            curve = trainer.losses({"rate": rate}, 0, splits.validation)
            record["trials"].append({"rate": rate, "losses": curve})
            save(path, record)
        on_run()
    for place, seed in enumerate(SEEDS):
        if place == len(record["test"]):
            record["test"].append(trainer.losses({"rate": best_rate(record)}, seed, splits.test))
            save(path, record)
        on_run()
    losses, rate = validation_losses(record), best_rate(record)
    return {
        "trials": {f"{tried:g}": losses[tried] for tried in sorted(losses)},
        "rate": rate,
        "is_at_edge": rate in (min(losses), max(losses)),
        "test": record["test"],
    }


def validation_losses(record: Mapping[str, Any]) -> dict[float, float]:
    return {trial["rate"]: best_loss(trial["losses"]) for trial in record["trials"]}


def best_rate(record: Mapping[str, Any]) -> float:
    losses = validation_losses(record)
    return min(sorted(losses), key=losses.__getitem__)
