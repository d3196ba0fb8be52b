"""Both curvature estimates against the true diagonal of the Hessian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import ctagd_optax as co
from benchmarks import data, reporting
from benchmarks.classifiers import classifier

EPOCH = 400
KEYS = 5
Vector = jax.Array


def estimators(rate: float) -> dict[str, optax.GradientTransformation]:
    secants = co.ctagd(
        rate, EPOCH, newton_rate=0.0, min_curvature=1e-6, max_curvature=1e6, variant="paper"
    )
    return {
        "Secants (CT-AGD)": secants,
        "Regression (centroid Newton)": co.centroid_newton(optax.sgd(rate), EPOCH),
        "With `weight_power=0`": co.centroid_newton(optax.sgd(rate), EPOCH, weight_power=0),
    }


def shares(
    gradient: Callable[[Vector, jax.Array], Vector],
    diagonal: Callable[[Vector], Vector],
    start: Callable[[jax.Array], Vector],
    rate: float,
) -> dict[str, float]:
    def share(tx: optax.GradientTransformation, key: jax.Array) -> jax.Array:
        start_key, sample_key = jax.random.split(key)
        run = co.minimize(gradient, start(start_key), tx, EPOCH, key=sample_key, progress=False)
        truth = diagonal(run.params)
        ratio = co.curvature(run.opt_state, run.params) / truth
        return jnp.mean((ratio > 0.5) & (ratio < 2), where=truth > 1e-4)

    keys = jax.random.split(jax.random.key(0), KEYS)
    return {
        name: float(np.mean([share(tx, k) for k in keys])) for name, tx in estimators(rate).items()
    }


def quadratic(noise: float, rate: float = 0.05) -> dict[str, float]:
    hessian = jnp.geomspace(0.1, 10, 2000)
    return shares(
        lambda x, key: hessian * x + noise * jax.random.normal(key, x.shape),
        lambda _: hessian,
        lambda key: jax.random.normal(key, hessian.shape),
        rate,
    )


def network(rate: float = 0.1) -> dict[str, float]:
    problem = classifier(data.digits(), hidden=(16,), batch=32)
    first, as_tree = ravel_pytree(problem.start())
    sgd = optax.sgd(rate)

    def gradient(x: Vector, key: jax.Array) -> Vector:
        return ravel_pytree(problem.gradient(as_tree(x), key))[0]

    return shares(
        gradient,
        jax.jit(lambda x: jnp.diag(jax.hessian(lambda x: problem.loss(as_tree(x)))(x))),
        lambda key: co.minimize(gradient, first, sgd, 2 * EPOCH, key=key, progress=False).params,
        rate,
    )


def tables(rows: dict[str, Any]) -> str:
    return reporting.table(
        ["Problem", *next(iter(rows.values()))],
        [[problem, *(f"{x:.0%}" for x in row.values())] for problem, row in rows.items()],
    )


if __name__ == "__main__":
    rows = {f"quadratic, σ = {noise:g}": quadratic(noise) for noise in (0, 0.01, 1)}
    rows["quadratic, σ = 1, twice the rate"] = quadratic(1, rate=0.1)
    rows["network"] = network()
    reporting.save("curvature", rows)
    reporting.publish("curvature", tables(rows))
