"""Eigentune with one part taken out at a time."""

from itertools import product
from typing import Any

import jax.numpy as jnp

from benchmarks import reporting
from benchmarks.harness.gain import score
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import ablated
from ctagd_optax.eigenbasis import axes, factors

WHOLE = {"curvature_power": 0.5, "slow_weight": 1.0}
SETTINGS = {"no curvature": {"curvature_power": 0.0}, "no long momentum": {"slow_weight": 0.0}}
PATCHES: dict[str, tuple[Any, str, Any]] = {
    "no flattening": (factors, "flattening", lambda gram, _: jnp.eye(len(gram))),
    "no damping under drift": (factors, "DAMPING", 0.0),
    "no bases": (axes, "_is_table", lambda *_: True),
}
RUNS = {
    "autoencoder": (800, {"rate": 0.01, "warm_up": 0.05, "weight_decay": 0.1}),
    "transformer": (800, {"rate": 0.01, "warm_up": 0.05, "weight_decay": 0.1}),
    "PPO": (0, {"rate": 7.5e-4, "clip": 0.5, "eps": 1e-5}),
}
CELLS = [
    *product(["autoencoder", "transformer"], ["whole", *SETTINGS, *PATCHES]),
    *product(["PPO"], ["whole", "no damping under drift"]),
]


def measure(workload: str, variant: str) -> Any:
    steps, settings = RUNS[workload]
    trainer = Trainer(workload, "eigentune", steps, lanes=3)
    return ablated(
        trainer, settings | WHOLE | SETTINGS.get(variant, {}), variant, PATCHES.get(variant)
    )


def tables(rows: Any) -> str:
    return reporting.grid("Score", rows, lambda w, v: score(rows[w][v], ".4g"))
