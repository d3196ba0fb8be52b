"""The search for a method's settings, on the validation split. Its trials come in rounds."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness.training import SEEDS, Trainer, Trial, for_json, marks
from benchmarks.optimizers import Settings

LONGEST_WALK = 12


def search(
    losses_at: Callable[[list[Settings]], Any],
    rate: float,
    choices: Mapping[str, Sequence[float]],
    stride: float = 2.0,
) -> Settings:
    """Brackets the rate; tries each other choice alone; then all that helped, at nearby rates."""
    tried: list[tuple[float, Settings]] = []

    def attempt(candidates: list[Settings]) -> Settings:
        rounded = [each | {"rate": float(f"{each['rate']:.3g}")} for each in candidates]
        tried.extend(zip(losses_at(rounded), rounded, strict=True))
        return min(tried, key=lambda trial: (trial[0], trial[1]["rate"]))[1]

    def bracket(settings: Settings, powers: Sequence[float]) -> Settings:
        rates, since = [settings["rate"] * stride**power for power in powers], len(tried)
        for _ in range(LONGEST_WALK):
            best = attempt([settings | {"rate": rate} for rate in rates])
            low, *_, high = sorted(each["rate"] for _, each in tried[since:])
            if best["rate"] not in (low, high):
                return best
            rates = [best["rate"] * stride ** (p if best["rate"] == high else -p) for p in (1, 2)]
        raise RuntimeError(f"No rate from {low:g} to {high:g} is better than both its neighbours.")

    first = bracket({name: x[0] for name, x in choices.items()} | {"rate": rate}, (-1, 0, 1))
    bar, since, joined = min(loss for loss, _ in tried), len(tried), first
    if others := [first | {name: x} for name, (_, *values) in choices.items() for x in values]:
        attempt(others)
    for loss, settings in sorted(tried[since:], key=lambda trial: -trial[0]):
        if loss < bar:
            joined = joined | {name: x for name, x in settings.items() if x != first[name]}
    return bracket(joined, (-0.5, 0, 0.5))


def tuned(
    trainer: Trainer,
    choices: Mapping[str, Sequence[float]],
    shares: Sequence[float] = (1,),
    stride: float = 2.0,
) -> dict[str, Any]:
    """The best settings, and what `tested` gives for them."""
    settings = search(
        lambda candidates: trainer.curves([Trial(each) for each in candidates]).min(1),
        trainer.workload.rate * trainer.method.relative_rate,
        choices,
        stride,
    )
    return tested(trainer, settings, shares)


def tested(trainer: Trainer, settings: Settings, shares: Sequence[float] = (1,)) -> dict[str, Any]:
    """Per new seed, the test scores: along one run, or of runs that are shares of its length."""
    horizons = [round(share * trainer.steps) for share in shares]
    scores = trainer.scores([Trial(settings | {"horizon": h}, s) for h in horizons for s in SEEDS])
    scores = np.moveaxis(np.hstack(np.split(scores, len(horizons))), -1, 0)
    return {
        "settings": settings,
        "steps": [steps for h in horizons for steps in marks(h, trainer.checks)],
        **dict(zip(("test", "error rate"), for_json(scores), strict=False)),
    }


def ablated(trainer: Trainer, settings: Settings, variant: str, patch: Any) -> dict[str, Any]:
    """`tested`, with a part of the package replaced: `patch` is (module, name, value), or None."""
    trainer.path = trainer.path.with_name(f"{trainer.path.name}, {variant}")
    with mock.patch.object(*patch) if patch else contextlib.nullcontext():
        return tested(trainer, settings)
