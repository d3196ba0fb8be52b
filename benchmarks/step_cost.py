"""The cost of one update beside `optax.adam`: jitted, with donated buffers, over whole epochs."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import reporting
from benchmarks.direct_ctagd import direct_ctagd
from ctagd_optax.epoch_newton.quantile import clipped_quantile

EPOCH = 100
REPEATS = 3
TREES = {"10 million": [(1000, 1000)] * 10, "100,000": [(100, 100)] * 10}
METHODS = {
    "`optax.adam`": optax.adam(1e-3),
    "`ctagd`, momentum": co.ctagd(0.01, EPOCH, momentum=0.9),
    "`ctagd`, momentum, paper": co.ctagd(0.01, EPOCH, momentum=0.9, variant="paper"),
    "direct transcription": direct_ctagd(0.01, EPOCH, momentum=0.9),
    "`centroid_newton`, momentum SGD": co.centroid_newton(optax.sgd(0.01, 0.9), EPOCH),
    "`adaptive_vr`": co.adaptive_vr(EPOCH, 0),
    "`adaptive_vr`, paper": co.adaptive_vr(EPOCH * 5 // 4, 0, variant="paper"),
    "`anytime_vr`": co.anytime_vr(0),
    "`anytime_vr`, paper": co.anytime_vr(0, variant="paper"),
}


def random_tree(shapes: list[tuple[int, int]], seed: int) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [jax.random.normal(key, shape) for key, shape in zip(keys, shapes, strict=True)]


def seconds(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


class Timer:
    """Times an epoch of `tx`. The methods take turns with Adam, so that they share the noise."""

    def __init__(self, tx: optax.GradientTransformation, grads: list[Any]) -> None:
        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.tx, self.grads = tx, grads
        arguments = grads[0], jax.eval_shape(tx.init, grads[0]), grads[0]
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.compile_seconds, self.step = seconds(lambda: jitted.lower(*arguments).compile())
        self.state_size = sum(leaf.size for leaf in jax.tree.leaves(arguments[1]))

    def epoch(self) -> np.ndarray:
        params = jax.tree.map(jnp.copy, self.grads[0])
        state, times = jax.block_until_ready(self.tx.init(params)), []
        for t in range(EPOCH):
            # STORM gets its sample twice, so that it runs and is paid for.
            sample = int(state.samples.number) if hasattr(state, "samples") else t
            took, (params, state) = seconds(self.step, params, state, self.grads[sample % 3])
            times.append(took)
        return np.array(times)


def measure_updates(shapes: list[tuple[int, int]]) -> dict[str, dict[str, float]]:
    grads = [random_tree(shapes, seed) for seed in range(3)]
    size = optax.tree.size(grads[0])
    timers = {name: Timer(tx, grads) for name, tx in METHODS.items()}
    adam = timers["`optax.adam`"]
    rows = {}
    for name, timer in tqdm(timers.items()):
        epochs = np.array([timer.epoch() / adam.epoch().mean() for _ in range(REPEATS)])
        rows[name] = {
            "mean": float(np.median(epochs.mean(axis=1))),
            "slowest": float(np.median(epochs, axis=0).max()),
            "temporary": timer.step.memory_analysis().temp_size_in_bytes / (4 * size),
            "state": timer.state_size / size,
            "compile": timer.compile_seconds / adam.compile_seconds,
        }
    return rows


def measure_quantile(shapes: list[tuple[int, int]]) -> float:
    """How many times faster than `jnp.quantile`, when the answer is not at a bound."""
    values = jax.tree.map(jnp.exp, random_tree(shapes, 0))
    by_sorting = jax.jit(lambda tree: jnp.quantile(ravel_pytree(tree)[0].clip(0.01, 1e3), 0.1))
    by_counting = jax.jit(lambda tree: clipped_quantile(tree, 0.1, 0.01, 1e3).value)
    np.testing.assert_allclose(by_counting(values), by_sorting(values), rtol=1e-5)
    ratios = [
        seconds(by_sorting, values)[0] / seconds(by_counting, values)[0] for _ in range(REPEATS)
    ]
    return float(np.median(ratios))


def tables(rows: dict[str, Any]) -> str:
    large, small = (rows["updates"][name] for name in TREES)

    def cells(name: str) -> list[str]:
        row = large[name]
        ratios = row["mean"], row["slowest"], small[name]["mean"], row["compile"]
        return [
            name,
            *(f"{x:.1f}×" for x in ratios),
            f"{row['temporary']:.2f}",
            f"{row['state']:.0f}",
        ]

    times = ["Mean", "Slowest", "Mean, small tree", "Compile"]
    updates = reporting.table(
        ["Update", *times, "Temporary copies", "State copies"], map(cells, large)
    )
    return f"{updates}\n\nThe quantile is {rows['quantile']:.0f} times faster than `jnp.quantile`."


if __name__ == "__main__":
    rows = {
        "updates": {name: measure_updates(shapes) for name, shapes in TREES.items()},
        "quantile": measure_quantile(TREES["10 million"]),
    }
    reporting.save("step_cost", rows)
    reporting.publish("step_cost", tables(rows))
