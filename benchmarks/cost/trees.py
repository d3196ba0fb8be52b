"""The shapes of real models' params, and the optimizers whose updates are costed on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import optax

import ctagd_optax as co
from benchmarks.optimizers import muon

type Shapes = dict[str, tuple[int, ...]]

STEPS = 64  # A whole epoch or budget, and a whole number of eigentune's cycles.


def _layers(block: Shapes, layers: int) -> Shapes:
    return {f"{i:02}.{name}": shape for i in range(layers) for name, shape in block.items()}


def gpt(width: int, layers: int, vocabulary: int) -> Shapes:
    d = width
    kernels = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    vectors: Shapes = {f"{name}_bias": shape[1:] for name, shape in kernels.items()}
    vectors |= {f"norm{i}_{part}": (d,) for i in (1, 2) for part in ("scale", "bias")}
    ends: Shapes = {
        "embedding": (vocabulary, d),
        "position": (1024, d),
        "scale": (d,),
        "bias": (d,),
    }
    return _layers(kernels | vectors, layers) | ends


def llama() -> Shapes:
    """Llama 3.2 of a billion params."""
    d, keys, wide = 2048, 512, 8192
    block: Shapes = {"q": (d, d), "k": (d, keys), "v": (d, keys), "o": (d, d), "down": (wide, d)}
    block |= {"gate": (d, wide), "up": (d, wide), "norm1": (d,), "norm2": (d,)}
    return _layers(block, 16) | {"embedding": (128_256, d), "norm": (d,)}


def alike(leaves: int, *shape: int) -> Shapes:
    return _layers({"w": shape}, leaves)


TREES: dict[str, Callable[[], Shapes]] = {
    "10 leaves of a million": partial(alike, 10, 1000, 1000),
    "200 leaves of a thousand": partial(alike, 200, 25, 40),
    "GPT, 2 layers of width 384": partial(gpt, 384, 2, 512),
    "GPT-2 small": partial(gpt, 768, 12, 50_304),
    "Llama of 1B": llama,
}


def _in_a_long_run(tx: Any, **counters: int) -> optax.GradientTransformationExtraArgs:
    """These methods do their rare work more often early in a run."""

    def init(params: Any) -> Any:
        return optax.tree.set(tx.init(params), **{k: jnp.int32(n) for k, n in counters.items()})

    return optax.GradientTransformationExtraArgs(init, tx.update)


_CTAGD = co.ctagd(0.01, STEPS, momentum=0.9)
MATRIX = {
    "AdamW": optax.adamw(1e-3),
    "Muon": muon(1e-3),
    "eigentune": _in_a_long_run(co.eigentune(1e-3), updates=100 * STEPS),
}
DIAGONAL = {
    "AdamW": MATRIX["AdamW"],
    "averaged": co.averaged(MATRIX["AdamW"]),
    "ctagd": _in_a_long_run(_CTAGD, epoch=1),
    "anytime_vr": _in_a_long_run(co.anytime_vr(0), gradients=100 * STEPS),
}
OTHERS = {
    "ctagd, first epoch": _CTAGD,
    "ctagd, paper": co.ctagd(0.01, STEPS, momentum=0.9, variant="paper"),
    "adaptive_vr, paper": co.adaptive_vr(STEPS * 5 // 4, 0, variant="paper"),
    "anytime_vr, paper": co.anytime_vr(0, variant="paper"),
}
