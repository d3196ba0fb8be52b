"""Small training runs of the kinds that the published CT-AGD formula ruins."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import ctagd_optax as co


class Use(NamedTuple):
    params: object
    loss: Callable  # (params, key): on a minibatch, or on all the data if the key is None.
    base: optax.GradientTransformation
    steps_per_epoch: int
    epochs: int


def losses(use, tx, seed=0):
    """The full loss of the answer and of `params`, after each update of the run's last quarter."""

    def step(carry, key):
        params, state = carry
        updates, state = tx.update(jax.grad(use.loss)(params, key), state, params)
        return optax.apply_updates(params, updates), state

    steps = use.epochs * use.steps_per_epoch

    def body(carry, item):
        carry = step(carry, item[0])
        points = co.eval_params(carry[1], carry[0]), carry[0]
        return carry, jax.lax.cond(
            item[1], lambda: jnp.stack([use.loss(x, None) for x in points]), lambda: jnp.zeros(2)
        )

    is_late = np.arange(steps) >= steps - max(use.epochs // 4, 1) * use.steps_per_epoch
    items = jax.random.split(jax.random.key(seed), steps), is_late
    _, values = jax.lax.scan(body, (use.params, tx.init(use.params)), items)
    return np.asarray(values)[is_late].T


def network(x, y, widths, batch=32, scale=1.0):
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y)
    sizes = [x.shape[1], *widths]
    rng = np.random.default_rng(0)
    params = {
        f"layer{i}": {"w": jnp.float32(rng.normal(size=(m, n)) / m**0.5), "b": jnp.zeros(n)}
        for i, (m, n) in enumerate(zip(sizes, widths, strict=False))
    }

    def loss(params, key):
        rows = slice(None) if key is None else jax.random.randint(key, (batch,), 0, len(x))
        h = x[rows]
        for i, layer in enumerate(params.values()):
            h = (jax.nn.relu(h) if i else h) @ layer["w"] + layer["b"]
        return scale * optax.softmax_cross_entropy_with_integer_labels(h, y[rows]).mean()

    return params, loss


def digits(base, steps_per_epoch=50, epochs=16, scale=1.0):
    x, y = datasets.load_digits(return_X_y=True)
    return Use(*network(x / 16, y, (32, 10), scale=scale), base, steps_per_epoch, epochs)


def fine_tuning(backbone=None):
    """A backbone trained on the digits 0 to 4 gets a new head for all ten."""
    x, y = datasets.load_digits(return_X_y=True)
    params, loss = network(x[y < 5] / 16, y[y < 5], (32, 10))
    descend = jax.jit(lambda p: jax.tree.map(lambda a, g: a - 0.5 * g, p, jax.grad(loss)(p, None)))
    for _ in range(100):
        params = descend(params)
    groups = {"layer0": backbone or optax.adam(1e-6), "layer1": optax.adam(1e-2)}
    use = digits(optax.partition(groups, {name: name for name in groups}))
    return use._replace(params=use.params | {"layer0": params["layer0"]})


def unscaled_features():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    params, loss = network(x, y, (2,))
    return Use(optax.tree.zeros_like(params), loss, optax.adam(3e-4), 18, 80)


def sparse_embeddings(rows=2000):
    target = jnp.float32(np.random.default_rng(0).normal(size=(rows, 8)))

    def loss(table, key):
        ids = jnp.arange(rows) if key is None else jax.random.randint(key, (16,), 0, rows)
        return jnp.mean(jnp.sum((table[ids] - target[ids]) ** 2, axis=1))

    return Use(jnp.zeros_like(target), loss, optax.sgd(2.0), 40, 24)


def quadratic(
    share_of_stable_rate,
    noise,
    momentum=0.0,
    size=200,
    flattest=None,
    steps_per_epoch=100,
    epochs=16,
    rotated=False,
):
    hessian = jnp.geomspace(flattest or (0.1 if noise else 0.001), 10, size)
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0] if rotated else None

    def loss(x, key):
        x = x if axes is None else jnp.float32(axes) @ x
        tilt = 0.0 if key is None else noise * jax.random.normal(key, x.shape)
        return jnp.mean(0.5 * hessian * x**2 + tilt * x) * size

    base = optax.sgd(share_of_stable_rate * 2 * (1 + momentum) / 10, momentum)
    return Use(jnp.ones(size), loss, base, steps_per_epoch, epochs)


USES = {
    "warm-up and cosine decay": lambda: digits(
        optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, 50, 800))
    ),
    "Muon": lambda: digits(optax.contrib.muon(3e-3), 100, 6),
    "fine-tuning": fine_tuning,
    "unscaled features": unscaled_features,
    "epochs of 5 steps": lambda: digits(optax.sgd(0.3), 5, 160),
    "epochs of 2 steps": lambda: digits(optax.sgd(0.3), 2, 400),
    "loss scaled by 100": lambda: digits(optax.adam(3e-3), scale=100.0),
    "loss scaled by 0.001": lambda: digits(optax.adam(3e-3), scale=1e-3),
    "sparse embeddings": sparse_embeddings,
    "noisy quadratic, 1/4 of the stable rate": lambda: quadratic(0.25, 0.1),
    "noisy quadratic, 1/2 of the stable rate": lambda: quadratic(0.5, 0.1),
    "noisy quadratic, momentum, 1/2 of the stable rate": lambda: quadratic(0.5, 0.1, 0.9),
    "noisy quadratic, 1/20 of the stable rate": lambda: quadratic(0.05, 1.0),
    "noisy quadratic in 3 dimensions": lambda: quadratic(0.25, 1.0, size=3, epochs=200),
    "well-conditioned quadratic": lambda: quadratic(
        0.5, 0.0, flattest=1.0, steps_per_epoch=50, epochs=4
    ),
    "noiseless quadratic, 1/2 of the stable rate": lambda: quadratic(0.5, 0.0),
    "noiseless quadratic, 0.9 of the stable rate": lambda: quadratic(0.9, 0.0),
    "rotated, noiseless, momentum": lambda: quadratic(0.5, 0.0, 0.9, 40, 0.01, 50, 8, True),
    "rotated, momentum that outlasts an epoch": lambda: quadratic(
        0.1, 0.1, 0.99, 40, 0.01, 50, 40, True
    ),
    "rotated, settled for many epochs": lambda: quadratic(0.1, 1.0, 0.0, 40, 0.01, 20, 200, True),
}
