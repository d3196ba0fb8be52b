"""Running one optimizer on one problem, under many keys at once."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
import optax

import ctagd_optax as co

METHODS = ("adaptive_vr", "anytime_vr")

# From a budget and a key.
Method = Callable[[int, jax.Array], optax.GradientTransformation]


class Problem(Protocol):
    def start(self) -> Any: ...
    def loss(self, params: Any, /) -> jax.Array: ...
    def gradient(self, params: Any, key: jax.Array, /) -> Any: ...


def ours(name: str, variant: Any = "practical") -> Method:
    if name == "adaptive_vr":
        return lambda budget, key: co.adaptive_vr(budget, key, variant=variant)
    return lambda budget, key: co.anytime_vr(key, variant=variant)


def answer(problem: Problem, method: Method, budget: int, key: jax.Array, shared: bool) -> Any:
    """Without `shared`, every gradient gets a fresh sample, as in a stock training loop."""
    tx = method(budget, key)
    if shared:
        run = co.minimize(
            problem.gradient, problem.start(), tx, budget, key=key, records=1, progress=False
        )
        return run.params

    def step(carry: tuple[Any, Any], sample: jax.Array) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        updates, state = tx.update(problem.gradient(params, sample), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = problem.start()
    samples = jax.random.split(jax.random.fold_in(key, 99), budget)
    (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), samples)
    return co.eval_params(state, params)


def score(problem: Problem, params: Any) -> dict[str, jax.Array]:
    loss, gradient = jax.value_and_grad(problem.loss)(params)
    return {"loss": loss, "gradient_norm": optax.tree.norm(gradient)}


def scores(
    problem: Problem, method: Method, budget: int, keys: int, *, shared: bool = True, seed: int = 0
) -> dict[str, np.ndarray]:
    """The true loss and gradient norm of the answer, per key."""

    @jax.jit
    def run(problem: Problem, keys: jax.Array) -> dict[str, jax.Array]:
        def one(key: jax.Array) -> dict[str, jax.Array]:
            return score(problem, answer(problem, method, budget, key, shared))

        is_small = optax.tree.size(problem.start()) < 1000  # Large models are faster one by one.
        return jax.vmap(one)(keys) if is_small else jax.lax.map(one, keys)

    return jax.device_get(run(problem, jax.random.split(jax.random.key(seed), keys)))
