"""Problems of many scales. Those in `HELD_OUT` had no part in choosing any method's constants.

Each is scored by its loss on all of its training data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks import data
from benchmarks.harness.workload import Sample, Splits, Workload, supervised, synthetic
from benchmarks.models import MLP, Transformer

STEPS, RATE = 2000, 1e-2


def on_rows(start: Any, error: Callable[..., Any], *columns: Any, batch: int = 32) -> Workload:
    splits = Splits(columns, columns, columns)
    return supervised(lambda _: start, error, steps=STEPS, rate=RATE, splits=splits, batch=batch)


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def classification(model: Any, x: Any, y: Any, batch: int = 32) -> Workload:
    def error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y)

    return on_rows(model.init(jax.random.key(0), x[:1]), error, x, y, batch=batch)


def regression(weight_scale: float, feature_decades: float = 0) -> Workload:
    units = np.logspace(-feature_decades / 2, feature_decades / 2, 10, dtype=np.float32)
    x = _normal(0, 1000, 10)
    y = weight_scale * (x @ _normal(1, 10) + 0.1 * _normal(2, 1000))
    return on_rows(jnp.zeros(10), lambda w, x, y: ((x @ w - y) / weight_scale) ** 2, x * units, y)


def poisson() -> Workload:
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, (1000, 3)).astype(np.float32)
    y = rng.poisson(np.exp(x @ [0.01, 0.02, -0.01])).astype(np.float32)
    return on_rows(jnp.zeros(3), lambda w, x, y: jnp.exp(x @ w) - y * (x @ w), x, y)


def gaussian() -> Workload:
    """Its gradient is not finite where the variance is negative."""

    def error(params: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.log(jnp.sqrt(params[1])) + (x - params[0]) ** 2 / (2 * params[1])

    return on_rows(jnp.array([0, 0.5]), error, 0.3 * _normal(0, 1000))


def breast_cancer() -> Workload:
    def error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ params[0] + params[1], y)

    x, y = datasets.load_breast_cancer(return_X_y=True)
    return on_rows((jnp.zeros((30, 2)), jnp.zeros(2)), error, x.astype(np.float32), y)


def embedding() -> Workload:
    table = _normal(0, 2000, 8)
    return on_rows(
        jnp.zeros_like(table), lambda w, i, y: ((w[i] - y) ** 2).sum(1), np.arange(2000), table
    )


def digits(largest_pixel: float = 1) -> Workload:
    x, y = data.digits()[0]
    return classification(MLP((32,)), largest_pixel * x, y)


def late_shift() -> Workload:
    problem = digits()

    def loss(params: Any, sample: Sample) -> jax.Array:
        (x, y), shift = sample.batch, 3 * (sample.step < 0.8 * STEPS)
        return problem.loss(params, sample._replace(batch=(x, (y + shift) % 10)))

    return problem._replace(loss=loss)


def variational() -> Workload:
    """A mean-field Gaussian for Bayesian logistic regression, by the reparameterized ELBO."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    signed = jnp.float32((2 * y[:, None] - 1) * (x - x.mean(0)) / x.std(0))

    def bound(params: Any, key: jax.Array, size: int) -> jax.Array:
        (mean, log_scale), noise = params, jax.random.normal(key, (size, 30))
        fit = jax.nn.softplus(-(mean + jnp.exp(log_scale) * noise) @ signed.T).sum(1)
        return fit + jnp.sum(mean**2 + jnp.exp(2 * log_scale) - 1 - 2 * log_scale) / 2

    return synthetic(lambda _: (jnp.zeros(30), jnp.zeros(30)), bound, 4, steps=STEPS, rate=RATE)


def pinn() -> Workload:
    """u″ = −sin 2πx on [0, 1] with u = 0 at both ends, scaled so that u has an amplitude of 1."""
    start = [_normal(0, 16), _normal(1, 16), _normal(2, 16, 16) / 4, _normal(3, 16) / 4]

    def error(params: Any, points: jax.Array) -> jax.Array:
        def u(x: Any) -> jax.Array:
            return jnp.tanh(jnp.tanh(params[0] * x + params[1]) @ params[2]) @ params[3]

        second = jax.vmap(jax.jacfwd(jax.jacfwd(u)))(points) / (2 * jnp.pi) ** 2
        return (second + jnp.sin(2 * jnp.pi * points)) ** 2 + u(0.0) ** 2 + u(1.0) ** 2

    return on_rows(jax.tree.map(jnp.asarray, start), error, np.linspace(0, 1, 256, dtype="f"))


def with_added_noise(loss: Callable[[Any], Any], start: Any, noise: float) -> Workload:
    """A sample adds the same noise to the gradient everywhere, so it cancels in a difference."""

    def sampled(x: jax.Array, sample: Sample) -> jax.Array:
        return loss(x) + noise * jax.random.normal(sample.key, x.shape) @ x

    return Workload(lambda _: jnp.asarray(start), sampled, lambda x, *_: loss(x), STEPS, RATE)


def rosenbrock(noise: float = 0) -> Workload:
    def loss(x: jax.Array) -> jax.Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return with_added_noise(loss, [-1.2, 1.0] * 3, noise)


def log_rates() -> Workload:
    """The log-rates of 200 Poisson variables. Their noise, the counts', is taken as Gaussian."""
    return with_added_noise(lambda x: jnp.mean(jnp.exp(x) - x - 1), 2 * _normal(0, 200), 1 / 200)


def separable(noise: float) -> Workload:
    """A diagonal quadratic, with curvatures from 0.001 to 10."""
    curvature = np.geomspace(1e-3, 10, 200, dtype=np.float32)
    return with_added_noise(lambda x: curvature @ x**2 / 2, np.ones(200, np.float32), noise)


def lora() -> Workload:
    """A network that knows the digits learns their mirror images, through factors of rank 4."""
    (x, y), known = data.digits()[0], digits()
    descend = jax.jit(lambda p: optax.tree.add_scale(p, -0.5, jax.grad(known.score)(p, (x, y), ())))
    first = known.start(jax.random.key(0))
    layers = jax.lax.fori_loop(0, 300, lambda _, p: descend(p), first)["params"].values()
    shapes = [layer["kernel"].shape for layer in layers]
    start = [(_normal(m, m, 4) / m**0.5, jnp.zeros((4, n))) for m, n in shapes]

    def error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for depth, (layer, (down, up)) in enumerate(zip(layers, params, strict=True)):
            x = (jax.nn.relu(x) if depth else x) @ (layer["kernel"] + down @ up) + layer["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(x, y)

    mirrored = x.reshape(-1, 8, 8)[..., ::-1].reshape(-1, 64)
    return on_rows(jax.tree.map(jnp.asarray, start), error, mirrored, y)


def language_model() -> Workload:
    alphabet, tokens = np.unique(list(data.tiny_shakespeare()[:170_000]), return_inverse=True)
    rows = tokens.reshape(-1, 17).astype(np.int32)
    model = Transformer(len(alphabet), layers=1, width=24)
    return classification(model, rows[:, :-1], rows[:, 1:], batch=8)


def fashion(hidden: tuple[int, ...]) -> Workload:
    x, y = data.fashion_mnist()[0]
    return classification(MLP(hidden), x[:20_000], y[:20_000])


def factorization() -> Workload:
    matrix = _normal(0, 200, 5) @ _normal(1, 5, 100) + 0.3 * _normal(2, 200, 100)
    start = jnp.asarray(_normal(3, 200, 5) / 10), jnp.asarray(_normal(4, 5, 100) / 10)
    return on_rows(
        start, lambda p, i, y: (p[0][i] @ p[1] - y) ** 2, np.arange(200), matrix, batch=8
    )


def quantile() -> Workload:
    """The 0.9 quantile of the diabetes data, in their own units."""

    def error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        residual = y - x @ params[0] - params[1]
        return jnp.maximum(0.9 * residual, -0.1 * residual)

    x, y = datasets.load_diabetes(return_X_y=True)
    return on_rows((jnp.zeros(10), jnp.zeros(())), error, np.float32(x), np.float32(y))


def autoencoder() -> Workload:
    x = data.digits()[0].inputs
    model: Any = MLP((32, 8, 32), 64, jnp.tanh)
    start = model.init(jax.random.key(0), x[:1])
    return on_rows(start, lambda p, x: (jax.nn.sigmoid(model.apply(p, x)) - x) ** 2, x)


HELD_OUT: dict[str, Callable[[], Workload]] = {
    "matrix factorization": factorization,
    "quantile regression": quantile,
    "autoencoder of digits": autoencoder,
    "Fashion-MNIST, ReLU network": lambda: fashion((32,)),
}
PROBLEMS: dict[str, Callable[[], Workload]] = {
    "Poisson regression": poisson,
    "Gaussian mean and variance": gaussian,
    "breast cancer, unscaled": breast_cancer,
    "2000 × 8 embedding": embedding,
    "weights of 10⁴": lambda: regression(1e4),
    "weights of 10⁻⁴": lambda: regression(1e-4),
    "features from 0.01 to 100": lambda: regression(1, feature_decades=4),
    "digits, pixels up to 255": lambda: digits(255),
    "labels change at 80%": late_shift,
    "variational inference": variational,
    "PINN": pinn,
    "Rosenbrock": rosenbrock,
    "LoRA": lora,
    "language model": language_model,
    "Fashion-MNIST, logistic": lambda: fashion(()),
    **HELD_OUT,
}
FOR_ABLATIONS: dict[str, Callable[[], Workload]] = {
    "log-rates": log_rates,
    "noisy Rosenbrock": lambda: rosenbrock(10),
    "diagonal quadratic": lambda: separable(0),
    "noisy diagonal quadratic": lambda: separable(0.01),
}
