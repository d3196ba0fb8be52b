"""Who competes, and which of their settings are tuned besides the rate."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

import ctagd_optax as co
from benchmarks.convergence.methods import WEIGHT_DECAY, Optimizer, muon
from benchmarks.soap import soap

WARM_UP = 0.05  # Of the horizon.


class Method(NamedTuple):
    factory: Callable[..., Optimizer]
    choices: Mapping[str, tuple[float, ...]]  # Per setting; the search starts from the first.
    is_scheduled: bool = True

    def optimizer(self, rate: Any, horizon: Any, **settings: Any) -> Optimizer:
        def schedule(count: Any) -> Any:
            t = count + 1
            return rate * jnp.minimum(t / WARM_UP, (horizon + 1 - t) / (1 - WARM_UP)) / horizon

        return self.factory(schedule if self.is_scheduled else rate, **settings)


def _eigentune(rate: Any, **settings: Any) -> Optimizer:
    return co.eigentune(rate, weight_decay=WEIGHT_DECAY, **settings)


_DECAYS = (WEIGHT_DECAY, 0.3, 0.01)
BASELINES = {
    "AdamW": Method(
        optax.adamw, {"weight_decay": _DECAYS, "b1": (0.9, 0.8, 0.95), "b2": (0.99, 0.95)}
    ),
    "Muon": Method(muon, {"weight_decay": _DECAYS, "beta": (0.95, 0.9, 0.8)}),
    "SOAP": Method(soap, {"weight_decay": _DECAYS, "b1": (0.95, 0.9, 0.8), "b2": (0.99, 0.95)}),
}
EIGENTUNE, ABLATION, AVERAGED = "eigentune", "eigentune, no curvature", "averaged eigentune"
OURS = {
    EIGENTUNE: Method(_eigentune, {}),
    ABLATION: Method(functools.partial(_eigentune, curvature_power=0.0), {}),
    AVERAGED: Method(lambda rate: co.averaged(_eigentune(rate)), {}, is_scheduled=False),
}
METHODS = BASELINES | OURS
