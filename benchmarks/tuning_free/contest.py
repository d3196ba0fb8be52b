"""Running each method on a problem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ctagd_optax as co
from benchmarks.tuning_free.problems import Problem

BUDGET = 2000
SEEDS = (1, 2, 3)  # Adam is tuned on seed 0.
LONGER = 4  # The budgets of the run that finds the floor.
OURS: dict[str, Callable[[jax.Array], optax.GradientTransformation]] = {
    "adaptive_vr": lambda seed: co.adaptive_vr(BUDGET, seed),
    "anytime_vr": co.anytime_vr,
}


def train(problem: Problem, tx: Any, seed: jax.Array, steps: Any) -> tuple[jax.Array, jax.Array]:
    """The loss of the answer, and of an average of the iterates with the weights that ours use."""

    def step(t: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, average, state = carry
        sample = co.sample_index(state) if "stage" in co.diagnostics(state) else t
        key = jax.random.fold_in(jax.random.key(seed), sample)
        grads = jax.grad(problem.sample_loss)(params, key, t / steps)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, average, 4 / (t + 4)), state

    start = problem.start, problem.start, tx.init(problem.start)
    params, average, state = jax.lax.fori_loop(0, steps, step, start)
    losses = problem.loss(co.eval_params(state, params)), problem.loss(average)
    return jax.tree.map(lambda loss: jnp.where(jnp.isfinite(loss), loss, jnp.inf), losses)


def _cosine(rate: Any, steps: Any) -> optax.Schedule:
    return lambda t: rate * jnp.cos(jnp.pi / 2 * t / steps) ** 2


def _medians(run: Callable[[int], Any]) -> list[float]:
    return np.median([run(seed) for seed in SEEDS], axis=0).tolist()


def ours(problem: Problem) -> dict[str, float]:
    def run(make: Any, seed: jax.Array) -> Any:
        return train(problem, make(seed), seed, BUDGET)

    return {name: _medians(jax.jit(functools.partial(run, make)))[0] for name, make in OURS.items()}


def rivals(problem: Problem) -> dict[str, float]:
    @jax.jit
    def adam(rate: float, steps: int, seed: jax.Array) -> Any:
        return train(problem, optax.adam(_cosine(rate, steps)), seed, steps)

    @jax.jit
    def prodigy(decays: bool, seed: jax.Array) -> Any:
        tx = optax.contrib.prodigy(lambda t: jnp.where(decays, _cosine(1, BUDGET)(t), 1))
        return train(problem, tx, seed, BUDGET)

    # Half decades, on a grid that grows until the best rate is well inside it.
    trial = functools.cache(lambda level: float(adam(10 ** (level / 2), BUDGET, 0)[0]))
    levels = range(-7, 0)
    while (level := min(levels, key=trial)) not in levels[1:-1]:
        levels = range(levels.start - (level == levels[0]), levels.stop + (level == levels[-1]))
    rate = 10 ** (level / 2)
    return {
        "start": float(problem.loss(problem.start)),
        "prodigy, averaged": _medians(functools.partial(prodigy, False))[1],
        "prodigy, cosine": _medians(functools.partial(prodigy, True))[0],
        "tuned Adam": _medians(functools.partial(adam, rate, BUDGET))[0],
        "floor": min(float(adam(r, LONGER * BUDGET, 0)[0]) for r in (rate, rate / 3)),
    }
