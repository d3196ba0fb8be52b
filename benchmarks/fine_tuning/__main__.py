"""Runs the fine-tuning benchmark. An interrupted run goes on from where it stopped."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import reporting
from benchmarks.convergence import tuning
from benchmarks.convergence.training import Trainer
from benchmarks.convergence.workloads import Workload
from benchmarks.fine_tuning import encoder, report
from benchmarks.records import Records
from benchmarks.steps_to_loss.methods import Method

STEPS, EPOCH, TRIALS = 120, 30, 3
FIRST_RATES = {"full": 3e-4, "LoRA": 3e-3, "head": 3e-3}
TUNED = {"AdamW": Method(optax.adamw, {}), "eigentune": Method(co.eigentune, {})}
# Each gets AdamW's tuned rate, or has none.
WRAPPED = {
    "averaged AdamW": Method(lambda rate: co.averaged(optax.adamw(rate)), {}),
    "centroid Newton over AdamW": Method(lambda r: co.centroid_newton(optax.adamw(r), EPOCH), {}),
    "CT-AGD over AdamW": Method(lambda rate: co.curvature_tuned(optax.adamw(rate), EPOCH), {}),
}
UNTUNED = {
    "adaptive_vr": Method(lambda _: co.adaptive_vr(STEPS, 0), {}),
    "anytime_vr": Method(lambda _: co.anytime_vr(0), {}),
    "prodigy, with decay": Method(optax.contrib.prodigy, {}),
}


def scores(trainer: Trainer, rate: float) -> dict[str, float]:
    workload, settings = trainer.workload, {"rate": rate, "horizon": STEPS}
    carry = trainer.start(0, settings)
    for rows in trainer.batches(0, STEPS):
        carry = trainer.step(carry, settings, trainer.train, rows)
    variables, (_, validation, test) = trainer.answer(carry, trainer.train), workload.splits
    logits: Any = jax.jit(workload.model.apply)(variables, test.inputs)
    return {
        "validation": float(trainer.held_out_loss(variables, validation)),
        "loss": float(workload.error(logits, test.labels).mean()),
        "accuracy": float(np.mean(logits.argmax(-1) == test.labels)),
    }


def measure(workload: Workload, mode: str, records: Records) -> dict[str, Any]:
    methods = {"AdamW": TUNED["AdamW"]} if mode == "head" else TUNED | WRAPPED | UNTUNED
    rows: dict[str, Any] = {}
    for name, method in tqdm(methods.items(), mode):
        trainer = Trainer(workload, method.optimizer)

        def run(rate: float, name: str = name, trainer: Trainer = trainer) -> dict[str, float]:
            return records.get([name, rate], functools.partial(scores, trainer, rate))

        rate = rows["AdamW"]["rate"] if name in WRAPPED else 1.0
        if name in TUNED:
            losses: dict[float, float] = {}
            while len(losses) < TRIALS or rate in (min(losses), max(losses)):
                tried = float(f"{tuning.next_rate(losses, FIRST_RATES[mode]):.2g}")
                losses[tried] = np.nan_to_num(run(tried)["validation"], nan=np.inf)
                rate = min(losses, key=losses.__getitem__)
        rows[name] = run(rate) | {"rate": None if name in UNTUNED else rate}
    return rows


if __name__ == "__main__":
    folder = reporting.RUNS / "fine_tuning"
    rows = {m: measure(encoder.workload(m), m, Records(folder / m)) for m in FIRST_RATES}
    reporting.save("fine_tuning", rows)
    reporting.publish("fine_tuning", report.tables(rows))
