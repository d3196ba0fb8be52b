"""Fine-tuning a pretrained text encoder: in full, with LoRA, and the head alone."""

from itertools import product
from typing import Any

from benchmarks import reporting
from benchmarks.harness.gain import score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tested, tuned

UNTUNED = ("adaptive_vr", "Prodigy, cosine")
CELLS = [
    ("MiniLM, head", "AdamW"),
    *product(["MiniLM, full", "MiniLM, LoRA"], ["AdamW", "eigentune"]),
    *product(["MiniLM, LoRA"], UNTUNED),
]


def measure(workload: str, method: str) -> Any:
    trainer = Trainer(workload, method, lanes=1)
    if method in UNTUNED:
        return tested(trainer, {"rate": 1.0})
    choices: dict[str, Any] = {
        "head_rate": (10, 3) if "full" in workload else (1,),
        "warm_up": (0.1,),
    }
    if method == "AdamW":
        choices |= {"warm_up": (0.1, 0.3), "clip": (1.0,)}
    return tuned(trainer, choices)


def tables(rows: Any) -> str:
    def cell(workload: str, method: str) -> str:
        result = rows[workload][method]
        return score(result) + f" ({result['settings']['rate']:g})" * (method not in UNTUNED)

    return reporting.grid("Test loss (rate)", rows, cell)
