"""Our untuned methods beside Optax's tuning-free ones, and beside tuned SGD and Adam."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

from benchmarks import data, reporting, runs
from benchmarks.classifiers import classifier
from benchmarks.oracles import Oracle

BUDGETS = (500, 2000, 8000)
MEASURES = ("gradient_norm", "loss")
Factory = Callable[[optax.Schedule], optax.GradientTransformation]
TUNING_FREE: dict[str, Factory] = {
    "dog": optax.contrib.dog,
    "prodigy": optax.contrib.prodigy,
    "dadapt_adamw": optax.contrib.dadapt_adamw,
}
TUNED: dict[str, Factory] = {"SGD": functools.partial(optax.sgd, momentum=0.9), "Adam": optax.adam}
Scores = dict[str, float]


@functools.partial(jax.jit, static_argnames="factory")
def _peer_run(
    problem: runs.Problem, factory: Factory, rate: float, cosine: bool, budget: int, key: jax.Array
) -> tuple[Any, Any]:
    """The last iterate, and an average with the weights that our methods use."""
    tx = factory(lambda t: rate * jnp.where(cosine, jnp.cos(jnp.pi / 2 * t / budget) ** 2, 1))

    def step(t: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, average, state = carry
        updates, state = tx.update(
            problem.gradient(params, jax.random.fold_in(key, t)), state, params
        )
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, average, 4 / (t + 4)), state

    params = problem.start()
    return jax.lax.fori_loop(0, budget, step, (params, params, tx.init(params)))[:2]


def _mean_scores(problem: runs.Problem, points: list[Any]) -> Scores:
    """A run that diverged scores infinity."""
    found = [jax.jit(runs.score)(problem, point) for point in points]
    means = {name: np.mean([each[name] for each in found]) for name in MEASURES}
    return {
        name: float(np.nan_to_num(mean, nan=np.inf, posinf=np.inf)) for name, mean in means.items()
    }


def _tuned(problem: runs.Problem, factory: Factory, budget: int, keys: jax.Array) -> Scores:
    """Per measure, the best of a grid of half decades on other keys, grown past its edge."""

    def scores(level: int, keys: jax.Array) -> Scores:
        rate = 10 ** (level / 2)
        return _mean_scores(
            problem, [_peer_run(problem, factory, rate, True, budget, k)[0] for k in keys]
        )

    tuning_keys = jax.random.split(jax.random.key(1), max(len(keys) // 4, 1))
    trial = functools.cache(lambda level: scores(level, tuning_keys))
    final = functools.cache(lambda level: scores(level, keys))

    trained = float(problem.loss(problem.start())) / 2

    def best(measure: str, levels: range = range(-8, 1)) -> float:
        # A network whose units have all died has a tiny gradient, so a trial must have trained.
        level = min(levels, key=lambda x: (trial(x)["loss"] > trained, trial(x)[measure]))
        if level in levels[1:-1]:
            return final(level)[measure]
        return best(measure, range(levels.start - 1, levels.stop + 1))

    return {measure: best(measure) for measure in MEASURES}


def measure(problem: runs.Problem, budget: int, key_count: int) -> dict[str, Scores]:
    keys = jax.random.split(jax.random.key(0), key_count)
    found = {}
    for method in runs.METHODS:
        scores = runs.scores(problem, runs.ours(method), budget, key_count)
        found[method] = {name: float(scores[name].mean()) for name in MEASURES}
    for name, factory in TUNING_FREE.items():
        constant, cosine = (
            [_peer_run(problem, factory, 1.0, decays, budget, key) for key in keys]
            for decays in (False, True)
        )
        found[name] = _mean_scores(problem, [last for last, _ in constant])
        found[f"{name}, averaged"] = _mean_scores(problem, [average for _, average in constant])
        found[f"{name}, cosine"] = _mean_scores(problem, [last for last, _ in cosine])
    for name, factory in TUNED.items():
        found[f"tuned {name}, cosine"] = _tuned(problem, factory, budget, keys)
    return found


Rows = dict[str, list[dict[str, Scores]]]  # Problem, budget, method, measure.


def _saving(curve: list[float], target: float) -> str:
    """How many times fewer gradients `curve` needs to reach `target`, interpolated in logs."""
    if curve[0] <= target:
        return f"over {BUDGETS[-1] // BUDGETS[0]}×"
    if curve[-1] > target:
        return f"not reached ({curve[-1] / target:.2f}× the norm)"
    needed = np.exp(np.interp(-np.log(target), -np.log(curve), np.log(BUDGETS)))
    return f"{BUDGETS[-1] / needed:.1f}×"


def tables(rows: Rows) -> str:
    finals = {problem: by_budget[-1] for problem, by_budget in rows.items()}
    methods = next(iter(finals.values()))
    scores = reporting.table(
        [f"Gradient norm / loss at {BUDGETS[-1]:,} gradients", *rows],
        [
            [
                method,
                *("{gradient_norm:.2g} / {loss:.3g}".format(**x[method]) for x in finals.values()),
            ]
            for method in methods
        ],
    )
    rivals = {
        "as they ship": list(TUNING_FREE),
        "in their best form": [name for name in methods if name.startswith(tuple(TUNING_FREE))],
    }
    savings = reporting.table(
        ["Fewer gradients than the best tuning-free peer", *rows],
        [
            [f"`{method}`, peers {form}"]
            + [
                _saving(
                    [found[method]["gradient_norm"] for found in rows[problem]],
                    min(finals[problem][name]["gradient_norm"] for name in names),
                )
                for problem in rows
            ]
            for form, names in rivals.items()
            for method in runs.METHODS
        ],
    )
    return f"{scores}\n\n{savings}"


def plot(rows: Rows) -> None:
    figure, axes = plt.subplots(2, len(rows), figsize=(12, 6.5), sharex=True, layout="constrained")
    for column, (problem, by_budget) in zip(axes.T, rows.items(), strict=True):
        column[0].set_title(problem)
        for panel, name in zip(column, MEASURES, strict=True):
            curves = {m: [found[m][name] for found in by_budget] for m in by_budget[0]}
            shown = {m: curves[m] for m in curves if m in runs.METHODS or m.startswith("tuned")}
            for form in ("", ", averaged", ", cosine"):
                shown[f"best tuning-free{form}"] = np.min(
                    [curves[m + form] for m in TUNING_FREE], 0
                )
            for label, curve in shown.items():
                panel.loglog(BUDGETS, curve, "o-" if label in runs.METHODS else ".--", label=label)
            panel.set_ylabel(name.replace("_", " "))
            panel.set_xticks(BUDGETS, labels=BUDGETS)
            panel.set_xticks([], minor=True)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("gradient evaluations")
    figure.savefig(reporting.PLOTS / "peers.png", dpi=100)


if __name__ == "__main__":
    fashion = data.fashion_mnist()
    problems: dict[str, tuple[runs.Problem, int]] = {
        "Average-smooth oracle": (Oracle("average-smooth"), 16),
        "Fashion-MNIST logistic": (classifier(fashion, hidden=(), batch=32), 4),
        "Fashion-MNIST ReLU network": (classifier(fashion, hidden=(32,), batch=32), 4),
    }
    rows = {
        name: [measure(problem, budget, keys) for budget in tqdm(BUDGETS, name)]
        for name, (problem, keys) in problems.items()
    }
    reporting.save("peers", rows)
    reporting.publish("peers", tables(rows))
    plot(rows)
