"""The measurements. Each gives seconds per update for Adam and for our methods, from one run."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.convergence import workloads
from benchmarks.convergence.methods import Clock, Method
from benchmarks.convergence.training import Trainer, seconds_per_step
from benchmarks.step_cost import interfaces, methods
from benchmarks.step_cost.interfaces import Epoch, timed
from ctagd_optax.epoch_newton.quantile import clipped_quantile

Shapes = list[tuple[int, int]]
Results = dict[str, dict[str, float]]
MAIN: Shapes = [(1000, 1000)] * 10
SECONDS_PER_CASE = 12


def take_turns(epochs: Mapping[str, Epoch]) -> Results:
    """Rounds of one epoch each, so that the methods share the machine's noise."""
    for epoch in epochs.values():
        epoch()
    started, rounds = time.monotonic(), list[dict[str, np.ndarray]]()
    while not rounds or (time.monotonic() - started < SECONDS_PER_CASE and len(rounds) < 15):
        rounds.append({name: epoch() for name, epoch in epochs.items()})
    return {
        name: {
            "mean": float(np.median([times[name].mean() for times in rounds])),
            "slowest": float(np.median([times[name] for times in rounds], axis=0).max()),
        }
        for name in epochs
    }


def seconds_per_pass(tree: Any) -> float:
    """To read or to write `tree` once, from a kernel that does both in place."""
    halve = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf / 2, tree), donate_argnums=0)
    # Copies take turns, since an update's working set does not stay in the cache either.
    copies, times = [jax.tree.map(jnp.copy, tree) for _ in range(4)], []
    for turn in range(20):
        seconds, copies[turn % 4] = timed(halve, copies[turn % 4])
        times.append(seconds)
    return float(np.median(times)) / 2


def by_size(shapes: Shapes, dtype: Any = jnp.float32, chosen: Any = methods.DEFAULTS) -> Results:
    grads = interfaces.gradients(shapes, dtype)
    size, one_pass = optax.tree.size(grads[0]), seconds_per_pass(grads[0])
    facts, epochs = {}, {}
    for name, tx in chosen.items():
        seconds, step = timed(interfaces.compiled_step, tx, grads[0])
        epochs[name] = interfaces.jitted(tx, grads, step)
        facts[name] = {
            "parameters": size,
            "compile": seconds,
            "temporary": step.memory_analysis().temp_size_in_bytes / (4 * size),
            "state": optax.tree.size(jax.eval_shape(tx.init, grads[0])) / size,
            "floor": methods.PASSES[name] * one_pass,
        }
    return {name: facts[name] | times for name, times in take_turns(epochs).items()}


def by_interface(name: str) -> Results:
    grads, make = interfaces.gradients(MAIN), interfaces.INTERFACES[name]
    return take_turns({method: make(tx, grads) for method, tx in methods.DEFAULTS.items()})


def minimize_against_scan() -> Results:
    """On the convergence benchmark's MLP, for a real gradient."""
    workload = workloads.FULL["MLP"]()
    batch = jax.tree.map(lambda x: jnp.asarray(x[:1024]), workload.splits.train)

    def gradient(params: Any, key: jax.Array) -> Any:
        rows = jax.random.randint(key, (workload.batch_size,), 0, 1024)
        return jax.grad(workload.loss)(params, jax.tree.map(lambda x: x[rows], batch))

    loops = {"scan": interfaces.scanned, "minimize": interfaces.minimized}
    times = {
        name: take_turns(
            {k: make(tx, [workload.start(0)], gradient, 500) for k, make in loops.items()}
        )
        for name, tx in methods.with_budget(500).items()
    }
    return {name: {k: both[k]["mean"] for k in loops} for name, both in times.items()}


def whole_step(name: str) -> Results:
    """A stock loop on one of the convergence benchmark's workloads."""
    workload = dataclasses.replace(workloads.FULL[name](), steps_per_epoch=methods.STEPS)

    def trainer(tx: optax.GradientTransformation) -> Trainer:
        class Fixed(Method):
            def optimizer(self, clock: Clock, rate: Any, **settings: Any) -> Any:
                return tx

        return Trainer(workload, Fixed(""))

    runs = {method: (trainer(tx), 0.0) for method, tx in methods.DEFAULTS.items()}
    return {method: {"mean": s} for method, s in seconds_per_step(runs, rounds=7).items()}


def quantile() -> Results:
    """Where the answer is not at a bound, so that it has to search."""
    values = jax.tree.map(jnp.exp, interfaces.gradients(MAIN)[0])
    ways = {
        "sorting": jax.jit(lambda tree: jnp.quantile(ravel_pytree(tree)[0].clip(0.01, 1e3), 0.1)),
        "counting": jax.jit(lambda tree: clipped_quantile(tree, 0.1, 0.01, 1e3).value),
    }
    np.testing.assert_allclose(ways["counting"](values), ways["sorting"](values), rtol=1e-5)
    return {name: {"mean": timed(way, values)[0]} for name, way in ways.items()}


MAIN_SIZE = "10 million"
SIZES: dict[str, Callable[[], Results]] = {
    "10,000": lambda: by_size([(25, 40)] * 10),
    "100,000": lambda: by_size([(100, 100)] * 10),
    "1 million": lambda: by_size([(250, 400)] * 10),
    MAIN_SIZE: lambda: by_size(MAIN, chosen=methods.ALL),
    "100 million": lambda: by_size([(2500, 4000)] * 10),
}
TREES: dict[str, Callable[[], Results]] = {
    "10 million, bfloat16": lambda: by_size(MAIN, jnp.bfloat16),
    "100,000 in 100 leaves": lambda: by_size([(25, 40)] * 100),
    "1 million in 100 leaves": lambda: by_size([(100, 100)] * 100),
    "10 million in 1,000 leaves": lambda: by_size([(100, 100)] * 1000),
}
WHOLE_STEPS = {f"{n} step": functools.partial(whole_step, n) for n in ("CNN", "transformer")}
CASES: dict[str, Callable[[], Results]] = {
    **SIZES,
    **TREES,
    **{name: functools.partial(by_interface, name) for name in interfaces.INTERFACES},
    **WHOLE_STEPS,
    "minimize against scan": minimize_against_scan,
    "quantile": quantile,
}
