"""What an update compiles to for an H100. It needs the extra `h100`, and no GPU."""

from itertools import product
from typing import Any

import jax

from benchmarks import reporting
from benchmarks.cost import trees
from benchmarks.cost.h100 import modelled
from ctagd_optax.eigenbasis.eigentune import TURN_EVERY
from ctagd_optax.eigenbasis.step import OBSERVE_EVERY

IS_TIMED = True
CELLS = [
    *product(["GPT-2 small", "GPT-2 small on 8", "Llama of 1B on 8"], trees.MATRIX),
    *product(["10 leaves of a million"], [*trees.DIAGONAL, "ctagd, paper"]),
]


def measure(case: str, method: str) -> Any:
    jax.config.update("jax_platforms", "cpu")
    tree, _, devices = case.partition(" on ")
    shares = (1 / OBSERVE_EVERY, OBSERVE_EVERY / TURN_EVERY) if method == "eigentune" else ()
    tx = (trees.MATRIX | trees.DIAGONAL | trees.OTHERS)[method]
    return modelled(tx, trees.TREES[tree](), int(devices or 1), shares)


def tables(rows: Any) -> str:
    def cells(figures: dict[str, float]) -> list[str]:
        return [
            f"{x:.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:.2f}"
            for x in figures.values()
        ]

    body = ([case, method, *cells(x)] for case, row in rows.items() for method, x in row.items())
    return reporting.table(["Tree", "", *rows["GPT-2 small"]["AdamW"]], body)
