"""The paper's Table 1: how the true gradient norm falls with the budget, under three oracles."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import ctagd_optax as co
from benchmarks import bounds, reporting
from benchmarks.oracles import KINDS, Oracle

# The gradients that Algorithm 2 has used at a report, so that each point is equally fresh.
BUDGETS = tuple(5 * 2**k - 3 for k in range(6, 13, 2))
KEYS = 32
# From the far start, the shortest runs of Algorithm 1 cannot reach the minimum.
OFFSETS = {"near": 0.3, "far": 1.0}
METHODS = ("adaptive_vr", "anytime_vr")
EXPONENTS = {"noiseless": -1 / 2, "average-smooth": -1 / 3, "standard-smooth": -1 / 4}
LOG_POWERS = {"noiseless": 0, "average-smooth": 1, "standard-smooth": 1 / 2}  # Algorithm 2's.
FLOOR = 1e-7  # Smaller norms are float32's rounding of the starting point, and count as this.
_CASES: list[Any] = [
    *product(METHODS, KINDS, [1], ["near"]),
    ("adaptive_vr", "standard-smooth", 1, "far"),
    *product(METHODS, KINDS[1:], [0.1, 0.01], ["near"]),
]
CELLS = list(product([", ".join(map(str, case)) for case in _CASES], ["paper"]))


def measure(case: Any, variant: str) -> dict[str, Any]:
    method, kind, noise, start = case.split(", ")
    return curve(Oracle(kind, float(noise), offset=OFFSETS[start]), method, variant, BUDGETS, KEYS)


def curve(oracle: Oracle, method: str, variant: str, budgets: Sequence[int], keys: int) -> Any:
    # Algorithm 2 needs no budget, so one run serves them all.
    runs = [[budget] for budget in budgets] if method == "adaptive_vr" else [budgets]
    norms = np.vstack([_along_a_run(oracle, method, variant, marks, keys) for marks in runs])
    norms = np.maximum(norms, FLOOR)

    def slope(values: Any) -> float:
        return float(np.polyfit(np.log(budgets), np.log(values), 1)[0])

    rng = np.random.default_rng(0)
    resampled = [slope(norms[:, rng.integers(keys, size=keys)].mean(1)) for _ in range(2000)]
    theorem = bounds.theorem_1 if method == "adaptive_vr" else bounds.theorem_2
    log_power = LOG_POWERS[oracle.kind] if method == "anytime_vr" else 0
    return {
        "mean": norms.mean(1).tolist(),
        "bound": [theorem(oracle, budget) for budget in budgets],
        "slope": slope(norms.mean(1)),
        "slope_interval": np.quantile(resampled, [0.025, 0.975]).tolist(),
        "table_slope": EXPONENTS[oracle.kind] + log_power * slope(1 + np.log(budgets)),
    }


def _along_a_run(oracle: Oracle, method: str, variant: str, marks: Any, keys: int) -> np.ndarray:
    def run(key: jax.Array) -> jax.Array:
        tx = getattr(co, method)(*marks * (method == "adaptive_vr"), key, variant=variant)

        def step(_: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            x, state = carry
            updates, state = tx.update(oracle.gradient(x, co.sample_key(state)), state, x)
            return x + updates, state

        def stretch(carry: tuple[Any, Any], steps: jax.Array) -> tuple[Any, jax.Array]:
            x, state = jax.lax.fori_loop(0, steps, step, carry)
            return (x, state), jnp.linalg.norm(jax.grad(oracle.loss)(co.eval_params(state, x)))

        start = oracle.start(), tx.init(oracle.start())
        return jax.lax.scan(stretch, start, jnp.diff(jnp.array([0, *marks])))[1]

    return np.array(jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), keys))).T


def tables(rows: Any) -> str:
    def slope(result: dict[str, Any]) -> str:
        is_exact = np.array(result["mean"]) <= 2 * FLOOR
        if is_exact[-1]:
            return f"at rounding level by T = {BUDGETS[is_exact.argmax()]:,}"
        return "{:.2f} ({:.2f} to {:.2f})".format(result["slope"], *result["slope_interval"])

    def cells(case: str) -> list[str]:
        results = rows[case].values()
        closest = max(np.divide(result["mean"], result["bound"]).max() for result in results)
        expected = rows[case]["paper"]["table_slope"]
        return [case, f"{expected:.2f}", *map(slope, results), f"{closest:.3f}"]

    headers = ["Method, oracle, σ, start", "Table 1", "Measured", "Largest mean / bound"]
    return reporting.table(headers, map(cells, rows))


def plot(rows: Any) -> Any:
    figure, panels = plt.subplots(2, 3, figsize=(10, 6), sharex=True, layout="constrained")
    for panel, (method, kind) in zip(panels.flat, product(METHODS, KINDS), strict=True):
        row = rows[f"{method}, {kind}, 1, near"]
        panel.loglog(BUDGETS, row["paper"]["bound"], "k--", label="the theorem's bound")
        panel.loglog(BUDGETS, row["paper"]["mean"], "o-", markersize=4, label="measured")
        panel.set_title(f"{method}, {kind}", fontsize=11)
    panels[0, 0].legend()
    figure.supxlabel("gradient evaluations")
    figure.supylabel("mean true gradient norm")
    return figure
