"""Trains one Flax network on scikit-learn's digits with each optimizer, in a stock loop."""

import argparse
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import data, reporting
from benchmarks.classifiers import Classifier, classifier

BATCH = 32


def optimizers(steps_per_epoch: int, epochs: int) -> dict[str, optax.GradientTransformation]:
    """Nothing is tuned: these are the rates that people try first."""
    adamw = optax.adamw(1e-3)
    return {
        "AdamW": adamw,
        "Muon": optax.contrib.muon(1e-3, consistent_rms=0.2),
        "eigentune": co.eigentune(1e-3),
        "averaged(eigentune)": co.averaged(co.eigentune(1e-3)),
        "curvature_tuned(AdamW)": co.curvature_tuned(adamw, steps_per_epoch),
        "centroid_newton(AdamW)": co.centroid_newton(adamw, steps_per_epoch),
        "adaptive_vr": co.adaptive_vr(steps_per_epoch * epochs, key=0),
        "anytime_vr": co.anytime_vr(key=0),
    }


@jax.jit
def train_step(state: TrainState, problem: Classifier, rows: np.ndarray) -> TrainState:
    return state.apply_gradients(grads=jax.grad(problem.loss)(state.params, rows))


@jax.jit
def evaluate(state: TrainState, problem: Classifier) -> tuple[jax.Array, jax.Array]:
    weights = co.eval_params(state.opt_state, state.params)
    return problem.loss(weights), problem.accuracy(weights)


def train(
    problem: Classifier, name: str, tx: optax.GradientTransformation, epochs: int
) -> np.ndarray:
    """The training loss and the test accuracy after each epoch."""
    state = TrainState.create(apply_fn=problem.model.apply, params=problem.start(), tx=tx)
    rng, history = np.random.default_rng(0), []
    for _ in tqdm(range(epochs), f"{name:22}", unit="epoch", ncols=90):
        for rows in rng.permutation(len(problem.train.labels)).reshape(-1, BATCH):
            state = train_step(state, problem, rows)
        history.append(jax.device_get(evaluate(state, problem)))
    return np.array(history)


def plot(histories: dict[str, np.ndarray], path: Path) -> None:
    figure, (loss, accuracy) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    for name, history in histories.items():
        epochs, style = np.arange(len(history)) + 1, "--" if name in ("AdamW", "Muon") else "-"
        loss.semilogy(epochs, history[:, 0], style, label=name)
        accuracy.plot(epochs, history[:, 1], style)
    loss.set(xlabel="epoch", ylabel="training loss")
    accuracy.set(xlabel="epoch", ylabel="test accuracy (%)", ylim=(90, 100))
    figure.legend(loc="outside right center")
    figure.suptitle("Digits: one seed, nothing tuned")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    problem = classifier(data.digits(), hidden=(64,), batch=BATCH)
    histories, rows = {}, []
    for name, tx in optimizers(len(problem.train.labels) // BATCH, options.epochs).items():
        start = time.perf_counter()
        histories[name] = train(problem, name, tx, options.epochs)
        loss, accuracy = histories[name][-1]
        rows.append([name, f"{loss:.4f}", f"{accuracy:.1f}%", f"{time.perf_counter() - start:.1f}"])
    headers = ["Optimizer", "Training loss", "Test accuracy", "Seconds, with compiling"]
    print(f"\n{reporting.table(headers, rows)}\n")
    plot(histories, options.plot)
    print(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    main()
