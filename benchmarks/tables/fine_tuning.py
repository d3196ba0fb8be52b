"""Fine-tuning a pretrained text encoder for 120 noisy steps, untuned and with tuned AdamW."""

from itertools import product
from typing import Any

import numpy as np

from benchmarks import reporting
from benchmarks.harness.gain import best_so_far, score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested, tuned
from benchmarks.workloads.encoder import SPEAKERS

WORKLOADS = ("MiniLM, LoRA", "MiniLM, full")
CELLS = [
    *product(WORKLOADS, ["AdamW", "adaptive_vr", "anytime_vr"]),
    *product(WORKLOADS[:1], ["Prodigy, cosine"]),
]


def measure(workload: str, method: str) -> Any:
    trainer = Trainer(workload, method, lanes=1)
    if method != "AdamW":
        return tested(trainer, {"rate": 1.0})
    head_rates = (10, 3) if "full" in workload else (1,)
    return tuned(trainer, {"head_rate": head_rates, "warm_up": (0.1, 0.3), "clip": (1.0,)})


def tables(rows: Any) -> str:
    def cell(workload: str, method: str) -> str:
        ours, theirs = (
            np.log(SPEAKERS) - best_so_far(rows[workload][x]).mean() for x in (method, "AdamW")
        )
        return f"{score(rows[workload][method])} ({ours / theirs:.0%})"

    return reporting.grid("Test loss (share of tuned AdamW's fall)", rows, cell)
