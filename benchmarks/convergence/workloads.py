"""What is trained. To add a workload, add a function that returns one to `FULL`."""

import dataclasses
import pydoc_data.topics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks import data
from benchmarks.classifiers import MLP
from benchmarks.convergence import models
from benchmarks.data import Split

CONTEXT = 32


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module  # Gives logits. With BatchNorm, it takes a flag `train`.
    splits: Splits
    batch_size: int
    steps_per_epoch: int
    first_rates: Mapping[str, float]  # Where the search starts, for "SGD", "AdamW" and "Muon".
    epochs: int = 8
    error: Callable[[Any, Any], jax.Array] = optax.softmax_cross_entropy_with_integer_labels
    held_out_error: Callable[[Any, Any], jax.Array] | None = None  # If it is not `error`.

    def start(self, seed: int) -> Any:
        return self.model.init(jax.random.key(seed), self.splits.train.inputs[:1])["params"]

    def loss(self, params: Any, batch: Split) -> jax.Array:
        logits, _ = self.model.apply({"params": params}, batch.inputs, mutable="batch_stats")
        return self.error(logits, batch.labels).mean()

    def variables(self, params: Any, training_inputs: np.ndarray) -> Any:
        """Adds any BatchNorm statistics, refitted, since averaged weights come with none."""
        _, statistics = self.model.apply({"params": params}, training_inputs, mutable="batch_stats")
        return {"params": params, **statistics}

    def held_out_loss(self, variables: Any, batch: Split) -> jax.Array:
        mode: dict[str, Any] = {"train": False} if "batch_stats" in variables else {}
        error = self.held_out_error or self.error
        return error(self.model.apply(variables, batch.inputs, **mode), batch.labels).mean()


def _with_validation(train: Split, test: Split) -> Splits:
    """Holds out the last sixth of the training set."""
    cut = len(train.labels) * 5 // 6
    return Splits(Split(*(x[:cut] for x in train)), Split(*(x[cut:] for x in train)), test)


def on_images(model: nn.Module, images: tuple[Split, Split], **first_rates: float) -> Workload:
    splits = _with_validation(*images)
    return Workload(model, splits, 128, len(splits.train.labels) // 128, first_rates)


def mlp(images: tuple[Split, Split]) -> Workload:
    return on_images(MLP((128, 64), "head"), images, SGD=0.05, AdamW=3e-3, Muon=3e-3)


def cnn(images: tuple[Split, Split]) -> Workload:
    return on_images(models.CNN(), images, SGD=0.1, AdamW=1e-2, Muon=1e-2)


def logistic(images: tuple[Split, Split]) -> Workload:
    """Each pixel is in a unit of its own, drawn log-uniformly from 0.1 to 10."""
    units = np.power(10, np.random.default_rng(0).uniform(-1, 1, images[0].inputs.shape[1]))
    train, test = (Split(x * units.astype(np.float32), labels) for x, labels in images)
    model = nn.Dense(10, kernel_init=nn.initializers.zeros)
    return on_images(model, (train, test), SGD=1e-2, AdamW=3e-3, Muon=1e-2)


def autoencoder(images: tuple[Split, Split]) -> Workload:
    """Reconstructs the images at half their resolution. The loss is an image's squared error."""

    def halved(pixels: np.ndarray) -> Split:
        side = round(pixels.shape[1] ** 0.5) // 2
        small = pixels.reshape(-1, side, 2, side, 2).mean((2, 4)).reshape(len(pixels), -1)
        return Split(small, small)

    def error(logits: jax.Array, pixels: jax.Array) -> jax.Array:
        return optax.squared_error(nn.sigmoid(logits), pixels).sum(-1)

    train, test = (halved(split.inputs) for split in images)
    workload = on_images(models.Autoencoder(), (train, test), SGD=0.03, AdamW=5e-3, Muon=1e-2)
    return dataclasses.replace(workload, error=error)


def transformer(text: str, steps_per_epoch: int = 250, **size: Any) -> Workload:
    """Predicts characters. The text is too long to repeat, so an epoch is a number of batches."""
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    rows = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    rows = np.random.default_rng(0).permutation(rows.astype(np.int32))
    held_out = len(rows) // 50
    parts = np.split(rows, [-2 * held_out, -held_out])
    splits = Splits(*(Split(part[:, :-1], part[:, 1:]) for part in parts))
    first_rates = {"SGD": 0.2, "AdamW": 1e-2, "Muon": 1e-2}
    return Workload(
        models.Transformer(len(alphabet), **size), splits, 16, steps_per_epoch, first_rates
    )


FULL: dict[str, Callable[[], Workload]] = {
    "logistic": lambda: logistic(data.fashion_mnist()),
    "MLP": lambda: mlp(data.fashion_mnist()),
    "CNN": lambda: cnn(data.fashion_mnist()),
    "transformer": lambda: transformer(data.tiny_shakespeare()),
}

# On data that needs no download: digits, and Python's own help text.
QUICK: dict[str, Callable[[], Workload]] = {
    "CNN": lambda: cnn(data.digits()),
    "transformer": lambda: transformer(
        "".join(pydoc_data.topics.topics.values())[:60_000], 8, layers=1
    ),
}
