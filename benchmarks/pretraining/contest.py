"""Each method is tuned, then run at shorter horizons, and its steps are timed."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import ctagd_optax as co
from benchmarks.convergence import tuning
from benchmarks.convergence.methods import WEIGHT_DECAY, muon
from benchmarks.convergence.training import Curve, Settings, Trainer
from benchmarks.convergence.workloads import Workload
from benchmarks.records import Records
from benchmarks.soap import soap
from benchmarks.step_cost.interfaces import timed
from benchmarks.steps_to_loss.methods import AVERAGED, EIGENTUNE, OURS, Method

EPOCH = 50
WARM_UP = 16  # Of those with no schedule.
CHECKS = 8
SAMPLE_EVERY = 7


def _adamw(rate: Any, b1: Any = 0.8, b2: Any = 0.99) -> optax.GradientTransformation:
    return optax.adamw(rate, b1, b2, weight_decay=WEIGHT_DECAY)


def _warming(rate: Any) -> optax.Schedule:
    return lambda count: rate * optax.linear_schedule(1 / WARM_UP, 1, WARM_UP)(count)


# The baselines start from the momenta that won most often in the benchmark of steps to a loss.
METHODS = {
    "AdamW": Method(_adamw, {"b1": (0.8, 0.9, 0.7), "b2": (0.99, 0.95)}),
    "Muon": Method(muon, {"beta": (0.9, 0.8, 0.7, 0.95)}),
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


def marks(horizon: int) -> list[int]:
    return [horizon * (i + 1) // CHECKS for i in range(CHECKS)]


def train(
    trainer: Trainer, name: str, horizon: int, start: Settings, records: Records
) -> dict[str, Any]:
    """Rates a factor of 2 apart until the best has a worse one on each side, or 5 are tried.

    Then the other choices of each setting that `start` does not give. With a schedule, a shorter
    horizon needs a run of its own.
    """
    method = METHODS[name]
    quarters = (1, 2, 3) if name == EIGENTUNE else (1, 2)  # It is held to Muon's loss too.
    shorter = [horizon * i // 4 for i in quarters if method.is_scheduled]
    checks = [horizon] if method.is_scheduled else marks(horizon)

    def curve(settings: Settings, checks: list[int]) -> Curve:
        return tuning.recorded(records, trainer, settings | {"horizon": checks[-1]}, 0, checks)

    def loss(settings: Settings) -> float:
        return tuning.best_loss(curve(settings, checks)[-1:])

    best = {setting: values[0] for setting, values in method.choices.items()} | start
    losses: dict[float, float] = {}
    while len(losses) < 5 and (len(losses) < 3 or best["rate"] in (min(losses), max(losses))):
        tried = tuning.next_rate(losses, start["rate"], stride=2)
        losses[tried] = loss(best | {"rate": tried})
        best["rate"] = min(losses, key=losses.__getitem__)
    for setting, values in method.choices.items():
        if setting not in start:
            best = min((best | {setting: value} for value in values), key=loss)
    return {
        "rates": sorted(losses.items()),
        "settings": best,
        "steps": shorter + checks,
        "losses": [curve(best, [steps])[0] for steps in shorter] + curve(best, checks),
    }


def costs(trainers: dict[str, Trainer], rows: dict[str, Any], horizon: int) -> dict[str, Any]:
    """The seconds up to each mark. It needs a quiet machine, whose noise the methods share.

    Eigentune's steps get cheaper as it goes, so all of them are timed; of the others', a sample.
    """
    found, steps, carries = {}, {}, {}
    jax.clear_caches()
    for name, trainer in trainers.items():
        settings = jax.device_put(rows[name]["settings"] | {"horizon": horizon})
        carries[name], batches = trainer.start(0, settings), trainer.batches(0, horizon)
        started = time.perf_counter()
        step = trainer.step.lower(carries[name], settings, trainer.train, batches[0]).compile()
        seconds = time.perf_counter() - started
        memory: Any = step.memory_analysis()
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(carries[name]))
        found[name] = {"compile": seconds, "bytes": weights + memory.temp_size_in_bytes}
        steps[name] = step, (settings, trainer.train)

    times: dict[str, list[float]] = {name: [] for name in trainers}
    for t, batch in enumerate(batches):
        for name, (step, arguments) in steps.items():
            if EIGENTUNE in name or t % SAMPLE_EVERY == 0:
                seconds, carries[name] = timed(step, carries[name], *arguments, batch)
                times[name].append(seconds)
    for name, each in times.items():
        each = each if EIGENTUNE in name else [float(np.mean(each[1:]))] * horizon
        found[name]["seconds"] = [sum(each[:mark]) for mark in marks(horizon)]
    return found


def measure(
    workload: Workload, horizon: int, starts: Mapping[str, Settings], folder: Path, is_timed: bool
) -> dict[str, Any]:
    """`starts` names the methods, each with the settings that its tuning starts from."""
    trainers = {name: Trainer(workload, METHODS[name].optimizer) for name in starts}
    rows = {n: train(t, n, horizon, starts[n], Records(folder / n)) for n, t in trainers.items()}
    if is_timed:
        found = Records(folder / "costs").get(list(starts), lambda: costs(trainers, rows, horizon))
        rows = {name: row | found[name] for name, row in rows.items()}
    return rows
