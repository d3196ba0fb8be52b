"""Each method at three rates, then at shorter horizons, and what its steps cost."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import optax

import ctagd_optax as co
from benchmarks.convergence import tuning
from benchmarks.convergence.methods import WEIGHT_DECAY, muon
from benchmarks.convergence.training import Trainer, seconds_per_step
from benchmarks.convergence.workloads import Workload
from benchmarks.records import Records
from benchmarks.soap import soap
from benchmarks.steps_to_loss.methods import AVERAGED, EIGENTUNE, OURS, Method

EPOCH = 50
WARM_UP = 16  # Of those with no schedule.
CHECKS = 8


def _adamw(rate: Any) -> optax.GradientTransformation:
    return optax.adamw(rate, b1=0.8, b2=0.99, weight_decay=WEIGHT_DECAY)


def _warming(rate: Any) -> optax.Schedule:
    return lambda count: rate * optax.linear_schedule(1 / WARM_UP, 1, WARM_UP)(count)


# The baselines have the momenta that won most often in the benchmark of steps to a loss.
METHODS = {
    "AdamW": Method(_adamw, {}),
    "Muon": Method(lambda rate: muon(rate, beta=0.9), {}),
    EIGENTUNE: OURS[EIGENTUNE],
    "SOAP": Method(lambda rate: soap(rate, b1=0.8, weight_decay=WEIGHT_DECAY), {}),
    "schedule-free AdamW": Method(
        lambda rate: optax.contrib.schedule_free_adamw(rate, WARM_UP, weight_decay=WEIGHT_DECAY),
        {},
        is_scheduled=False,
    ),
    AVERAGED: OURS[AVERAGED],
    "centroid Newton over AdamW": Method(
        lambda rate: co.centroid_newton(_adamw(_warming(rate)), EPOCH), {}, is_scheduled=False
    ),
    "CT-AGD over AdamW": Method(lambda rate: co.curvature_tuned(_adamw(rate), EPOCH), {}),
}
MAIN = tuple(METHODS)[:3]


def train(trainer: Trainer, name: str, horizon: int, rate: float, records: Records) -> Any:
    """Rates a factor of 2 apart until the best has a worse one on each side, or 5 are tried."""
    is_scheduled = METHODS[name].is_scheduled
    checks = [horizon] if is_scheduled else [horizon * (i + 1) // CHECKS for i in range(CHECKS)]

    def curve(rate: float, checks: list[int]) -> list[float | None]:
        return tuning.recorded(records, trainer, {"rate": rate, "horizon": checks[-1]}, 0, checks)

    losses: dict[float, float] = {}
    while len(losses) < 5 and (len(losses) < 3 or rate in (min(losses), max(losses))):
        tried = tuning.next_rate(losses, rate, stride=2)
        losses[tried] = tuning.best_loss(curve(tried, checks)[-1:])
        rate = min(losses, key=losses.__getitem__)
    steps = [horizon // 4, horizon // 2, horizon] if is_scheduled else checks
    found = [curve(rate, [n])[0] for n in steps] if is_scheduled else curve(rate, checks)
    return {"rates": sorted(losses.items()), "rate": rate, "steps": steps, "losses": found}


def costs(trainers: dict[str, Trainer], rows: dict[str, Any], horizon: int) -> dict[str, Any]:
    """Needs a quiet machine."""
    runs = {n: (t, {"rate": rows[n]["rate"], "horizon": horizon}) for n, t in trainers.items()}
    found = {}
    jax.clear_caches()
    for name, (trainer, settings) in runs.items():
        settings = jax.device_put(settings)
        arguments = trainer.start(0, settings), settings, trainer.train, trainer.batches(0, 1)[0]
        started = time.perf_counter()
        memory: Any = trainer.step.lower(*arguments).compile().memory_analysis()
        seconds = time.perf_counter() - started
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments[0]))
        found[name] = {"compile": seconds, "bytes": weights + memory.temp_size_in_bytes}
    return {n: found[n] | {"seconds": s} for n, s in seconds_per_step(runs, rounds=2).items()}


def measure(
    workload: Workload, horizon: int, rate: float, names: Sequence[str], folder: Any, timed: bool
) -> dict[str, Any]:
    trainers = {name: Trainer(workload, METHODS[name].optimizer) for name in names}
    rows = {n: train(t, n, horizon, rate, Records(folder / n)) for n, t in trainers.items()}
    if timed:
        found = Records(folder / "costs").get(names, lambda: costs(trainers, rows, horizon))
        rows = {name: row | found[name] for name, row in rows.items()}
    return rows
