"""Writes checkpoints of a new format: `python -m tests.conformance.save_states FOLDER NAME…`.

Each holds a run in mid-epoch or mid-phase, and how it ended under the code that saved it.
"""

import sys
from pathlib import Path

import flax.serialization
import jax

import ctagd_optax as co
from tests.conformance.methods import STEPS, loop, optimizer, start, step_function

SAVED_AT = 27


def saved_run(name):
    tx = optimizer(name)
    step = jax.jit(step_function(tx))
    run = loop(step, start(), tx.init(start()), range(SAVED_AT))
    params, state = loop(step, *run, range(SAVED_AT, STEPS))
    return {"run": run, "outcome": (params, co.eval_params(state, params))}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(saved_run(name)))
