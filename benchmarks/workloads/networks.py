"""Networks on images and on text."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import data, models
from benchmarks.data import Split
from benchmarks.harness.workload import Sample, Splits, Workload

STATISTICS_ROWS = 2048
HELD_OUT_TOKENS = 2**16
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def network(model: Any, splits: Splits, error: Any = cross_entropy, **fields: Any) -> Workload:
    """A Flax model. With BatchNorm it takes a flag `train`, and its statistics are refitted."""

    def applied(params: Any, inputs: Any) -> Any:
        return model.apply({"params": params}, inputs, mutable="batch_stats")

    def loss(params: Any, sample: Sample) -> jax.Array:
        return error(applied(params, sample.batch.inputs)[0], sample.batch.labels).mean()

    def score(params: Any, held_out: Split, train: Split) -> jax.Array:
        statistics = applied(params, train.inputs[:STATISTICS_ROWS])[1]
        mode = {"train": False} if statistics else {}
        outputs = model.apply({"params": params, **statistics}, held_out.inputs, **mode)
        loss = error(outputs, held_out.labels).mean()
        if error is not cross_entropy:
            return loss
        return jnp.stack([loss, jnp.mean(outputs.argmax(-1) != held_out.labels)])

    def start(key: jax.Array) -> Any:
        return model.init(key, splits.train.inputs[:1])["params"]

    return Workload(start, loss, score, splits=splits, **fields)


def on_images(model: Any, rate: float, change: Any = Split, **fields: Any) -> Workload:
    """On Fashion-MNIST, less its last sixth, as `change(pixels, labels)` gives it."""
    train, test = (change(*split) for split in data.fashion_mnist())
    train, validation = map(Split, *(np.split(column, [50_000]) for column in train))
    splits = Splits(train, validation, test)
    return network(model, splits, steps=1600, rate=rate, batch=128, **fields)


def logistic() -> Workload:
    """Each pixel is in a unit of its own, drawn log-uniformly from 0.1 to 10."""
    units = np.float32(10 ** np.random.default_rng(0).uniform(-1, 1, 784))
    model = nn.Dense(10, kernel_init=nn.zeros)
    return on_images(model, 2e-3, lambda pixels, labels: Split(pixels * units, labels))


def least_squares() -> Workload:
    """Independent features, each in a unit of its own from 0.1 to 10, and all of equal use."""
    rng, features = np.random.default_rng(0), 200
    x = rng.normal(size=(70_000, features)).astype(np.float32)
    y = x @ rng.normal(size=(features, 1)) / features**0.5 + 0.1 * rng.normal(size=(len(x), 1))
    columns = x * np.geomspace(0.1, 10, features, dtype=np.float32), np.float32(y)
    splits = Splits(*map(Split, *(np.split(column, [50_000, 60_000]) for column in columns)))
    model = nn.Dense(1, kernel_init=nn.zeros)
    return network(model, splits, optax.squared_error, steps=1600, rate=5e-4, batch=128)


def autoencoder() -> Workload:
    """Reconstructs the images at half their resolution. The loss is an image's squared error."""

    def halved(pixels: np.ndarray, _: np.ndarray) -> Split:
        small = pixels.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(len(pixels), -1)
        return Split(small, small)

    def error(logits: jax.Array, pixels: jax.Array) -> jax.Array:
        return optax.squared_error(nn.sigmoid(logits), pixels).sum(-1)

    model = models.MLP((128, 64, 32, 16, 32, 64, 128), 196, nn.tanh)
    return on_images(model, 1e-2, halved, error=error)


def windows(tokens: np.ndarray, context: int, held_out_tokens: int) -> Splits:
    """Shuffled windows, labelled with the next tokens."""
    rows = tokens[: len(tokens) // (context + 1) * (context + 1)].reshape(-1, context + 1)
    rows, held_out = np.random.default_rng(0).permutation(rows), held_out_tokens // context
    test, validation, train = np.split(rows.astype(np.int32), [held_out, 2 * held_out])
    return Splits(*(Split(part[:, :-1], part[:, 1:]) for part in (train, validation, test)))


def on_shakespeare(model: Any, steps: int, rate: float, batch: int = 16) -> Workload:
    """`model` has a vocabulary of 65 characters."""
    characters = np.frombuffer(data.tiny_shakespeare().encode(), np.uint8)
    splits = windows(np.unique(characters, return_inverse=True)[1], 32, HELD_OUT_TOKENS // 3)
    return network(model, splits, steps=steps, rate=rate, batch=batch)


def gpt(
    width: int = 128, steps: int = 400, batch: int = 64, layers: int = 4, context: int = 64
) -> Workload:
    """On bytes of text that it never sees twice, with products in bfloat16."""
    splits = windows(np.frombuffer(data.python_library(), np.uint8), context, HELD_OUT_TOKENS)
    if len(splits.train.labels) < steps * batch:
        raise ValueError(f"This GPT reads {steps * batch * context:,} bytes: set `$CTAGD_TEXT`.")
    model = models.Transformer(256, layers, width, max(width // 64, 2), 4, jnp.bfloat16)
    return network(model, splits, steps=steps, rate=1.28 / width, batch=batch)
