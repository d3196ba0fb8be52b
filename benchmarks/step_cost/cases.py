"""The measurements. Each gives seconds per update for Adam and for our methods, from one run."""

import functools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.step_cost import interfaces, methods
from benchmarks.step_cost.interfaces import Epoch, timed

Shapes = list[tuple[int, ...]]
Results = dict[str, dict[str, float]]
SECONDS_PER_CASE = 2


def transformer(layers: int, width: int, vocabulary: int) -> Shapes:
    """Per layer: attention's two matrices, the MLP's two, and two norms."""
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [(vocabulary, width), *[*matrices, (width,), (width,)] * layers]


def take_turns(epochs: Mapping[str, Epoch], skipped: int = 1) -> Results:
    """Rounds of one epoch each, so that the methods share the machine's noise."""
    started, rounds = time.monotonic(), list[dict[str, np.ndarray]]()
    while not rounds or (time.monotonic() - started < SECONDS_PER_CASE and len(rounds) < 15):
        rounds.append({name: epoch() for name, epoch in epochs.items()})
    return {
        name: {"mean": float(np.median([times[name][skipped:].mean() for times in rounds]))}
        for name in epochs
    }


def host_share(tx: Any, step: Any, grads: Any) -> float:
    """Of an update, that for which the call blocks. For the rest, the host is free to go on."""
    params = jax.tree.map(jnp.copy, grads)
    carry = jax.block_until_ready(step((params, tx.init(params)), grads))
    started = time.perf_counter()
    carry = step(carry, grads)
    returned = time.perf_counter() - started
    jax.block_until_ready(carry)
    return returned / (time.perf_counter() - started)


def by_tree(shapes: Shapes, chosen: Any = methods.DEFAULTS) -> Results:
    grads = interfaces.gradients(shapes)
    size, facts, epochs = optax.tree.size(grads[0]), {}, {}
    for name, tx in chosen.items():
        seconds, step = timed(interfaces.compiled_step, tx, grads[0])
        epochs[name] = interfaces.jitted(tx, grads, step)
        state = jax.tree.leaves(jax.eval_shape(tx.init, grads[0]))
        facts[name] = {
            "compile": seconds,
            "host": host_share(tx, step, grads[0]),
            "temporary": step.memory_analysis().temp_size_in_bytes / (4 * size),
            "state": sum(leaf.size for leaf in state) / size,
            "branches": len(
                re.findall(r" (while|conditional)\(", step.as_text().split("ENTRY")[1])
            ),
        }
    return {name: facts[name] | times for name, times in take_turns(epochs).items()}


def by_interface(name: str, shapes: Shapes) -> Results:
    grads, make = interfaces.gradients(shapes), interfaces.INTERFACES[name]
    chosen = methods.DEFAULTS | {"eigentune": methods.MATRIX["eigentune"]}
    epochs = {method: make(tx, grads) for method, tx in chosen.items()}
    for epoch in epochs.values():  # This compiles.
        epoch()
    return take_turns(epochs, skipped=0)


def by_transformer(*size: int, chosen: Any = methods.MATRIX) -> Results:
    return by_tree(transformer(*size), chosen)


TREES: dict[str, Callable[[], Results]] = {
    "10 leaves of a million": lambda: by_tree([(1000, 1000)] * 10, methods.ALL),
    "200 leaves of a thousand": lambda: by_tree([(25, 40)] * 200),
    "transformer, 2 layers of width 384": lambda: by_transformer(2, 384, 512),
    "transformer, 25 layers of width 64": lambda: by_transformer(25, 64, 512),
}
_SMALL: Shapes = [(32, 32)] * 10
_LARGE: Shapes = [(320, 320)] * 10
_EVERY = list(interfaces.INTERFACES)
CALLS: dict[str, Callable[[], Results]] = {
    f"{name}, {size}": functools.partial(by_interface, name, shapes)
    for size, shapes, names in (("10,000", _SMALL, _EVERY), ("a million", _LARGE, _EVERY[:4]))
    for name in names
}
CASES = TREES | CALLS
