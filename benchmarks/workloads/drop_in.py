"""Small versions of what else people train, each with AdamW's usual settings for it."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

from benchmarks import data
from benchmarks.data import Split
from benchmarks.harness.workload import Sample, Splits, Workload, supervised, synthetic
from benchmarks.models import MLP
from benchmarks.workloads.networks import network, on_shakespeare

MODES = np.float32(np.stack(np.meshgrid(*[np.arange(-1.5, 2)] * 2), -1).reshape(-1, 2))
SPREAD = 0.05  # Of each of these 16 Gaussians.


def _start(model: nn.Module, inputs: int) -> Any:
    return lambda key: model.init(key, jnp.zeros(inputs))


def _mixture(key: jax.Array, size: int) -> jax.Array:
    which, noise = random.split(key)
    return random.choice(which, MODES, (size,)) + SPREAD * random.normal(noise, (size, 2))


def gan() -> Workload:
    """Both players step at once. The score is the share of the modes' mass that is missed."""
    generator: Any = MLP((64, 64), 2)
    critic: Any = MLP((64, 64), 1, nn.leaky_relu)

    def start(key: jax.Array) -> Any:
        first, second = random.split(key)
        return {"generator": _start(generator, 8)(first), "critic": _start(critic, 2)(second)}

    def draw(params: Any, key: jax.Array, size: int) -> jax.Array:
        return generator.apply(params["generator"], random.normal(key, (size, 8)))

    def loss(params: Any, sample: Sample) -> jax.Array:
        first, second = random.split(sample.key)
        real, fake, fixed = _mixture(first, 128), draw(params, second, 128), jax.lax.stop_gradient
        logits = (
            -critic.apply(params["critic"], real),
            critic.apply(params["critic"], fixed(fake)),
            -critic.apply(fixed(params["critic"]), fake),
        )
        return nn.softplus(jnp.stack(logits)).mean()

    def score(params: Any, *_: Any) -> jax.Array:
        distances = jnp.linalg.norm(draw(params, random.key(0), 8192)[:, None] - MODES, axis=-1)
        return 1 - jnp.minimum((distances < 4 * SPREAD).mean(0), 1 / len(MODES)).sum()

    return Workload(start, loss, score, 5000, 1e-3, usual={"b1": 0.5, "final": 1.0})


def pinn() -> Workload:
    """Poisson's equation on the unit square, solved by sin πx·sin 2πy; the relative error."""
    model: Any = MLP((32, 32, 32), 1, nn.tanh)

    def solution(x: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * x[..., 0]) * jnp.sin(2 * jnp.pi * x[..., 1])

    def loss(params: Any, sample: Sample) -> jax.Array:
        def u(x: jax.Array) -> jax.Array:
            return model.apply(params, 2 * x - 1)[..., 0]

        inside = random.uniform(sample.key, (64, 2))
        edge = jnp.where(jnp.arange(64)[:, None] % 2 == jnp.arange(2), inside.round(), inside)
        laplacian = jnp.trace(jax.vmap(jax.jacfwd(jax.jacfwd(u)))(inside), axis1=1, axis2=2)
        return jnp.mean((laplacian + 5 * jnp.pi**2 * solution(inside)) ** 2 + 100 * u(edge) ** 2)

    def score(params: Any, *_: Any) -> jax.Array:
        x = random.uniform(random.key(0), (4096, 2))
        return 2 * jnp.sqrt(jnp.mean((model.apply(params, 2 * x - 1)[:, 0] - solution(x)) ** 2))

    return Workload(_start(model, 2), loss, score, 2000, 1e-3)


def flow_matching() -> Workload:
    """The velocity along straight paths from a Gaussian to the mixture."""
    model: Any = MLP((64, 64, 64), 2, nn.silu)

    def error(params: Any, key: jax.Array, size: int) -> jax.Array:
        keys = random.split(key, 3)
        first, last = random.normal(keys[0], (size, 2)), _mixture(keys[1], size)
        t = random.uniform(keys[2], (size, 1))
        return (
            model.apply(params, jnp.hstack([first + t * (last - first), t])) - last + first
        ) ** 2

    return synthetic(_start(model, 3), error, 128, steps=2000, rate=1e-3)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(65, 32, name="embedding")(tokens)
        return nn.Dense(65, name="head")(nn.RNN(nn.GRUCell(64))(x))


def recurrent() -> Workload:
    return on_shakespeare(Recurrent(), 800, 3e-3)._replace(usual={"clip": 1.0})


def factorization() -> Workload:
    """Noisy ratings of rank 8, by 2,000 users of 500 items, with a power law of popularity."""
    rng, sizes, rank = np.random.default_rng(0), {"users": 2000, "items": 500}, 8
    pairs = [np.int32(n * rng.uniform(size=140_000) ** 3) for n in sizes.values()]
    users, items = (
        rng.normal(size=(n, rank))[i] for n, i in zip(sizes.values(), pairs, strict=True)
    )
    ratings = np.float32((users * items).sum(1) / rank**0.5 + 0.3 * rng.normal(size=len(users)))
    splits = Splits(
        *zip(*(np.split(x, [100_000, 120_000]) for x in (*pairs, ratings)), strict=True)
    )

    def start(key: jax.Array) -> Any:
        return {x: 0.1 * random.normal(random.fold_in(key, n), (n, 16)) for x, n in sizes.items()}

    def error(params: Any, user: jax.Array, item: jax.Array, rating: jax.Array) -> jax.Array:
        return ((params["users"][user] * params["items"][item]).sum(1) - rating) ** 2

    return supervised(start, error, steps=3000, rate=1e-2, splits=splits, batch=256)


def rare_positives() -> Workload:
    """0.2% of the labels are positive. The score is the log loss over the true model's, less 1."""
    model: Any = MLP((32, 32), 1)
    truth = np.float32(np.random.default_rng(0).normal(size=(2, 20)) / 20**0.5)

    def examples(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        x = random.normal(key, (size, 20))
        return x, x @ truth[0] + abs(x @ truth[1]) - 7.8

    def loss(params: Any, sample: Sample) -> jax.Array:
        first, second = random.split(sample.key)
        x, logits = examples(first, 64)
        labels = jnp.float32(random.bernoulli(second, nn.sigmoid(logits)))
        return optax.sigmoid_binary_cross_entropy(model.apply(params, x)[:, 0], labels).mean()

    def score(params: Any, *_: Any) -> jax.Array:
        x, logits = examples(random.key(0), 50_000)
        both = jnp.stack([model.apply(params, x)[:, 0], logits])
        ours, least = optax.sigmoid_binary_cross_entropy(both, nn.sigmoid(logits)).mean(1)
        return ours / least - 1

    return Workload(_start(model, 20), loss, score, 4000, 1e-3)


def little_data() -> Workload:
    """300 digits, seen 160 times each."""
    train, test = data.digits()
    few, others = map(Split, *(np.split(column, [300]) for column in train))
    splits = Splits(few, others, test)
    return network(MLP((64, 64)), splits, steps=1500, rate=1e-3, batch=32)
