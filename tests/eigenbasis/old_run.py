"""A network with every kind of leaf. As a script it saves a run: `python -m … FILE`.

`saved/format-3/network.pickle` holds params, state, and the loss after each later update.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ctagd_optax as co
from tests.driving import run

SHAPES = {"table": (1100, 6), "up": (6, 72), "bias": (72,), "down": (72, 8), "layers": (9, 8, 8)}
STACKED = dict.fromkeys(SHAPES) | {"layers": 1}
TX = co.averaged(co.eigentune(0.02, stacked_axes=STACKED), pull=0.0)
SAVED_AT, LATER = 400, 60


def start(seed=0):
    rng = np.random.default_rng(seed)
    return {k: jnp.float32(rng.normal(size=x) / max(x[-2:]) ** 0.3) for k, x in SHAPES.items()}


def outputs(params, tokens):
    x = jnp.tanh(params["table"][tokens].sum(1) @ params["up"] + params["bias"]) @ params["down"]
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) / 4, None), x, params["layers"])[0]


def loss(params, t, size=32):
    tokens = jax.random.randint(jax.random.key(t), (size, 4), 0, 40)
    return jnp.mean((outputs(params, tokens) - outputs(start(1), tokens)) ** 2)


def trained(params, state, first, steps):
    def gradient(params, t, _):
        return jax.grad(loss)(params, first + t)

    return run(TX, gradient, params, steps, lambda _, params: loss(params, 0, 512), state)


if __name__ == "__main__":
    params, state, _ = trained(start(), None, 0, SAVED_AT)
    saved = params, state, trained(params, state, SAVED_AT, LATER).seen
    Path(sys.argv[1]).write_bytes(pickle.dumps(jax.device_get(saved)))
