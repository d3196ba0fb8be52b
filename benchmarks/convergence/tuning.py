"""The protocol: a search for the rate on the validation split, then new seeds on the test split."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.convergence.training import Curve, Settings, Trainer
from benchmarks.records import Records

TRIALS = 6
SEEDS = (1, 2, 3)  # Tuning uses seed 0.
STRIDE = 3.0


def best_loss(curve: Curve) -> float:
    return min((loss for loss in curve if loss is not None), default=math.inf)


def next_rate(losses: Mapping[float, float], first: float, stride: float = STRIDE) -> float:
    """Walks until the best rate has a worse one on each side, then halves its wider gap."""
    if not losses:
        return first
    rates = sorted(losses)
    place = rates.index(min(rates, key=losses.__getitem__))
    if place == 0:
        return rates[0] / stride
    if place == len(rates) - 1:
        return rates[-1] * stride
    best, neighbours = rates[place], (rates[place - 1], rates[place + 1])
    other = max(neighbours, key=lambda r: (round(abs(math.log(r / best)), 1), -losses[r]))
    return math.sqrt(best * other)


def complete(
    records: Records, trainer: Trainer, first_rate: float, on_run: Callable[[], Any]
) -> dict[str, Any]:
    def curve(rate: float, seed: int) -> Curve:
        on_run()
        return recorded(records, trainer, {"rate": rate}, seed)

    losses: dict[float, float] = {}
    for _ in range(TRIALS):
        rate = float(f"{next_rate(losses, first_rate):.3g}")
        losses[rate] = best_loss(curve(rate, 0))
    rate = min(sorted(losses), key=losses.__getitem__)
    return {
        "trials": {f"{tried:g}": losses[tried] for tried in sorted(losses)},
        "rate": rate,
        "is_at_edge": rate in (min(losses), max(losses)),
        "test": [curve(rate, seed) for seed in SEEDS],
    }


def recorded(
    records: Records, trainer: Trainer, settings: Settings, seed: int, checks: Sequence[int] = ()
) -> Curve:
    """On the validation split for seed 0, and else on the test split."""
    splits = trainer.workload.splits
    held_out = splits.test if seed else splits.validation
    return records.get(
        [settings, checks, seed], lambda: trainer.losses(settings, seed, held_out, checks)
    )


def search(
    loss_at: Callable[[Settings], float],
    first_rate: float,
    choices: Mapping[str, Sequence[float]],
    rate_trials: int = 5,
) -> list[tuple[float, Settings]]:
    """Finds a rate, tries each other choice in turn, then one more rate. The best is first."""
    trials: list[tuple[float, Settings]] = []
    by_rate: dict[float, float] = {}

    def attempt(settings: Settings) -> float:
        trials.append((loss := loss_at(settings), settings))
        trials.sort(key=lambda trial: trial[0])
        return loss

    def another_rate() -> float:
        return float(f"{next_rate(by_rate, first_rate, stride=2):.3g}")

    for _ in range(rate_trials - 1):
        rate = another_rate()
        by_rate[rate] = attempt({name: x[0] for name, x in choices.items()} | {"rate": rate})
    for name, (_, *values) in choices.items():
        for value in values:
            attempt(trials[0][1] | {name: value})
    attempt(trials[0][1] | {"rate": another_rate()})
    return trials
