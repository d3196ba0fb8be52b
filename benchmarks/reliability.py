"""Is the answer a lottery? ReLU networks in a stock `TrainState` loop, under many keys."""

from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import data, reporting, runs
from benchmarks.classifiers import Classifier, classifier

KEYS = 20
CHECKS = 50


def accuracies(
    problem: Classifier, method: runs.Method, budget: int, keys: int
) -> tuple[np.ndarray, np.ndarray]:
    """Per key, the answer's test accuracy, and the best that `params` had at `CHECKS` times."""

    @jax.jit
    def run(problem: Classifier, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(state: TrainState, sample: jax.Array) -> tuple[TrainState, None]:
            return state.apply_gradients(grads=problem.gradient(state.params, sample)), None

        def stretch(state: TrainState, samples: jax.Array) -> tuple[TrainState, jax.Array]:
            state, _ = jax.lax.scan(step, state, samples)
            return state, problem.accuracy(state.params)

        method_key, data_key = jax.random.split(key)
        tx = method(budget, method_key)
        state = TrainState.create(apply_fn=problem.model.apply, params=problem.start(), tx=tx)
        samples = jax.random.split(data_key, (CHECKS, budget // CHECKS))
        state, along_the_path = jax.lax.scan(stretch, state, samples)
        answer = co.eval_params(state.opt_state, state.params)
        return problem.accuracy(answer), jnp.max(along_the_path)

    answers, path_bests = np.transpose([run(problem, jax.random.key(k)) for k in range(keys)])
    return answers, path_bests


def tables(rows: list[dict[str, Any]]) -> str:
    return reporting.table(
        [
            "Data",
            "Gradients",
            "Method",
            "Variant",
            "Worst key",
            "Median",
            "Median best on the path",
        ],
        [
            [row["data"], f"{row['budget']:,}", f"`{row['method']}`", row["variant"]]
            + [f"{row[name]:.1f}" for name in ("worst", "median", "path_best")]
            for row in rows
        ],
    )


if __name__ == "__main__":
    # With 41 and 101 updates between checks, they fall on every point of a five-gradient round.
    problems = {
        "digits": (classifier(data.digits(), hidden=(64,), batch=32), 2050),
        "Fashion-MNIST": (classifier(data.fashion_mnist(), hidden=(32,), batch=32), 5050),
    }
    rows = []
    cases = product(problems, runs.METHODS, ("paper", "practical"))
    for name, method, variant in tqdm(list(cases)):
        problem, budget = problems[name]
        answers, path_bests = accuracies(problem, runs.ours(method, variant), budget, KEYS)
        rows.append(
            {"data": name, "budget": budget, "method": method, "variant": variant}
            | {"worst": float(answers.min()), "median": float(np.median(answers))}
            | {"path_best": float(np.median(path_bests))}
        )
    reporting.save("reliability", rows)
    reporting.publish("reliability", tables(rows))
