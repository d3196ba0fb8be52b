"""The time of an update beside AdamW's, by tree and by interface."""

from typing import Any

import jax
import numpy as np
import optax

from benchmarks import reporting
from benchmarks.cost import interfaces, trees

IS_TIMED = True
ROUNDS = 2
BY_TREE = {
    "10 leaves of a million": trees.DIAGONAL | trees.OTHERS,
    "200 leaves of a thousand": trees.DIAGONAL | trees.MATRIX,
    "GPT, 2 layers of width 384": trees.MATRIX,
}
ONE_OF_EACH = ("AdamW", "ctagd", "anytime_vr", "eigentune")
SIZES = {"10,000": 32, "a million": 320}  # Entries in all, and the side of each of 10 leaves.
CELLS = [
    *((tree, "tree") for tree in BY_TREE),
    *((name, "10,000") for name in interfaces.INTERFACES),
    *((name, "a million") for name in list(interfaces.INTERFACES)[:4]),
]


def taking_turns(epochs: dict[str, interfaces.Epoch]) -> dict[str, float]:
    """Seconds per update, from rounds in which the methods share the machine's noise."""
    rounds = [[epoch().mean() for epoch in epochs.values()] for _ in range(ROUNDS)]
    return dict(zip(epochs, np.median(rounds, 0).tolist(), strict=True))


def on_tree(name: str, methods: dict[str, Any]) -> dict[str, Any]:
    grads = interfaces.gradients(trees.TREES[name]())
    copy, facts, epochs = 4 * optax.tree.size(grads[0]), {}, {}
    for method, tx in methods.items():
        seconds, step = interfaces.timed(interfaces.compiled_step, tx, grads[0])
        epochs[method] = interfaces.jitted(tx, grads, step)
        state = sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, grads[0]))
        )
        scratch = step.memory_analysis().temp_size_in_bytes
        facts[method] = {"compile": seconds, "state": state / copy, "scratch": scratch / copy}
    return {method: facts[method] | {"update": x} for method, x in taking_turns(epochs).items()}


def measure(case: str, kind: str) -> Any:
    if kind == "tree":
        return on_tree(case, BY_TREE[case])
    grads = interfaces.gradients(trees.alike(10, SIZES[kind], SIZES[kind]))
    methods = {name: (trees.DIAGONAL | trees.MATRIX)[name] for name in ONE_OF_EACH}
    epochs = {m: interfaces.INTERFACES[case](tx, grads) for m, tx in methods.items()}
    for epoch in epochs.values():
        epoch()  # Compiles.
    return taking_turns(epochs)


def _beside_adamw(seconds: dict[str, float]) -> list[str]:
    first, *others = seconds.values()
    return [f"{1e3 * first:.3g} ms", *(f"{x / first:.1f}×" for x in others)]


def of_tree(title: str, row: dict[str, Any]) -> str:
    updates = _beside_adamw({method: x["update"] for method, x in row.items()})
    facts = ([f"{x[key]:.1f}" for x in row.values()] for key in ("compile", "state", "scratch"))
    headers = [title, "Update", "Compiling, s", "State", "Scratch"]
    return reporting.table(headers, zip(row, updates, *facts, strict=True))


def tables(rows: Any) -> str:
    calls = {
        f"{case}, {size}": row[size] for size in SIZES for case, row in rows.items() if size in row
    }
    headers = ["An update, by interface and size", *next(iter(calls.values()))]
    by_interface = reporting.table(headers, ([c, *_beside_adamw(x)] for c, x in calls.items()))
    return "\n\n".join([*(of_tree(tree, rows[tree]["tree"]) for tree in BY_TREE), by_interface])
