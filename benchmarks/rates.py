"""The paper's Table 1: how the true gradient norm falls with the budget, under three oracles."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import bounds, reporting, runs
from benchmarks.oracles import KINDS, Oracle
from benchmarks.runs import METHODS

# The gradients that Algorithm 2 has used at a report, so that each point is equally fresh.
BUDGETS = tuple(5 * 2**k - 3 for k in range(6, 13, 2))
KEYS = 32
# From the far start, the shortest runs of Algorithm 1 cannot reach the minimum.
OFFSETS = {"near": 0.3, "far": 1.0}
VARIANTS = ("paper", "practical")
EXPONENTS = {"noiseless": -1 / 2, "average-smooth": -1 / 3, "standard-smooth": -1 / 4}
LOG_POWERS = {"noiseless": 0, "average-smooth": 1, "standard-smooth": 1 / 2}  # Algorithm 2's.
FLOOR = 1e-7  # Smaller norms are float32's rounding of the starting point, and count as this.


def measure(
    oracle: Oracle, method: str, variant: str, budgets: Sequence[int], keys: int
) -> dict[str, Any]:
    if method == "adaptive_vr":
        norms = np.array(
            [
                runs.scores(oracle, runs.ours(method, variant), b, keys)["gradient_norm"]
                for b in budgets
            ]
        )
    else:
        norms = _along_one_run(oracle, variant, budgets, keys)
    norms = np.maximum(norms, FLOOR)

    def slope(values: Any) -> float:
        return float(np.polyfit(np.log(budgets), np.log(values), 1)[0])

    rng = np.random.default_rng(0)
    resampled = [slope(norms[:, rng.integers(keys, size=keys)].mean(1)) for _ in range(2000)]
    theorem = bounds.theorem_1 if method == "adaptive_vr" else bounds.theorem_2
    log_power = LOG_POWERS[oracle.kind] if method == "anytime_vr" else 0
    return {
        "oracle": oracle.kind,
        "method": method,
        "variant": variant,
        "budgets": list(budgets),
        "mean": norms.mean(1).tolist(),
        "bound": [theorem(oracle, budget) for budget in budgets],
        "slope": slope(norms.mean(1)),
        "slope_interval": np.quantile(resampled, [0.025, 0.975]).tolist(),
        "table_slope": EXPONENTS[oracle.kind] + log_power * slope(1 + np.log(budgets)),
    }


def _along_one_run(oracle: Oracle, variant: Any, budgets: Sequence[int], keys: int) -> np.ndarray:
    def run(key: jax.Array) -> jax.Array:
        tx = co.anytime_vr(key, variant=variant)

        def step(_: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            x, state = carry
            updates, state = tx.update(oracle.gradient(x, co.sample_key(state)), state, x)
            return x + updates, state

        def stretch(carry: tuple[Any, Any], steps: jax.Array) -> tuple[Any, jax.Array]:
            x, state = jax.lax.fori_loop(0, steps, step, carry)
            return (x, state), runs.score(oracle, co.eval_params(state, x))["gradient_norm"]

        start = oracle.start(), tx.init(oracle.start())
        return jax.lax.scan(stretch, start, jnp.diff(jnp.array([0, *budgets])))[1]

    return np.array(jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), keys))).T


def tables(rows: list[dict[str, Any]]) -> str:
    def slope(row: dict[str, Any]) -> str:
        is_exact = np.array(row["mean"]) <= 2 * FLOOR
        if is_exact[-1]:
            return f"at rounding level by T = {row['budgets'][is_exact.argmax()]:,}"
        return "{:.2f} ({:.2f} to {:.2f})".format(row["slope"], *row["slope_interval"])

    def closest(pair: Sequence[dict[str, Any]]) -> float:
        return max(np.divide(row["mean"], row["bound"]).max() for row in pair)

    return reporting.table(
        [
            "Method",
            "Oracle",
            "σ",
            "Table 1",
            "Paper variant",
            "Practical variant",
            "Largest mean / bound",
        ],
        [
            [
                f"`{paper['method']}`",
                paper["oracle"] + (", far start" if paper["start"] == "far" else ""),
                "0" if paper["oracle"] == "noiseless" else f"{paper['noise']:g}",
                f"{paper['table_slope']:.2f}",
                slope(paper),
                slope(practical),
                f"{closest((paper, practical)):.3f}",
            ]
            for paper, practical in zip(rows[::2], rows[1::2], strict=True)
        ],
    )


def plot(rows: list[dict[str, Any]]) -> None:
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.5), sharex=True, layout="constrained")
    for row in rows:
        panel = axes[METHODS.index(row["method"]), KINDS.index(row["oracle"])]
        if row["variant"] == "paper":
            panel.loglog(row["budgets"], row["bound"], "k--", label="the theorem's bound")
        panel.loglog(row["budgets"], row["mean"], "o-", markersize=4, label=row["variant"])
        panel.set_title(f"{row['method']}, {row['oracle']}", fontsize=11)
    axes[0, 0].legend()
    figure.supxlabel("gradient evaluations")
    figure.supylabel("mean true gradient norm")
    figure.savefig(reporting.PLOTS / "rates.png", dpi=100)


if __name__ == "__main__":
    cases: list[Any] = [
        *product(["near"], METHODS, KINDS, [1.0]),
        ("far", "adaptive_vr", "standard-smooth", 1.0),
        *product(["near"], METHODS, KINDS[1:], [0.1, 0.01]),
    ]
    rows = [
        measure(Oracle(kind, noise, offset=OFFSETS[start]), method, variant, BUDGETS, KEYS)
        | {"start": start, "noise": noise}
        for start, method, kind, noise in tqdm(cases)
        for variant in VARIANTS
    ]
    reporting.save("rates", rows)
    reporting.publish("rates", tables(rows))
    plot([row for row in rows if (row["start"], row["noise"]) == ("near", 1)])
