"""Trains one Flax network on scikit-learn's digits with each optimizer, in a stock loop."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import tqdm

import ctagd_optax as co
from benchmarks import data, reporting
from benchmarks.models import MLP

BATCH = 32
MODEL: Any = MLP((64,))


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


def loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(
        MODEL.apply(params, inputs), labels
    ).mean()


@jax.jit
def train_step(state: TrainState, *batch: Any) -> TrainState:
    return state.apply_gradients(grads=jax.grad(loss)(state.params, *batch))


@jax.jit
def evaluate(state: TrainState, seen: Any, test: Any) -> tuple[jax.Array, jax.Array]:
    weights = co.eval_params(state.opt_state, state.params)
    is_right = MODEL.apply(weights, test.inputs).argmax(-1) == test.labels
    return loss(weights, *seen), 100 * is_right.mean()


def train(splits: Any, name: str, tx: optax.GradientTransformation, epochs: int) -> np.ndarray:
    """The training loss and the test accuracy after each epoch."""
    (inputs, labels), rng, history = splits[0], np.random.default_rng(0), []
    state = TrainState.create(apply_fn=None, params=MODEL.init(jax.random.key(0), inputs), tx=tx)
    for _ in tqdm(range(epochs), f"{name:22}", unit="epoch", ncols=90, disable=None):
        for rows in rng.permutation(len(labels)).reshape(-1, BATCH):
            state = train_step(state, inputs[rows], labels[rows])
        history.append(jax.device_get(evaluate(state, *splits)))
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

    splits = data.digits()
    histories, rows = {}, []
    for name, tx in optimizers(len(splits[0].labels) // BATCH, options.epochs).items():
        start = time.perf_counter()
        histories[name] = train(splits, name, tx, options.epochs)
        loss, accuracy = histories[name][-1]
        rows.append([name, f"{loss:.4f}", f"{accuracy:.1f}%", f"{time.perf_counter() - start:.1f}"])
    headers = ["Optimizer", "Training loss", "Test accuracy", "Seconds, with compiling"]
    print(f"\n{reporting.table(headers, rows)}\n")
    plot(histories, options.plot)
    print(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    main()
