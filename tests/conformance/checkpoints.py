"""Saving and loading a run in three ways. As a script, it resumes every run saved in a folder."""

import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from tests.conformance.methods import METHODS, STEPS, loop, optimizer, start, step_function

FORMATS = ("orbax", "msgpack", "nnx")


class Weights(nnx.Module):
    def __init__(self):
        for name, leaf in start().items():
            setattr(self, name, nnx.Param(leaf))


def nnx_tree(tx):
    model = Weights()
    return nnx.state(model), nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))["opt_state"]


def as_nnx(tx, run):
    """NNX orders a state's fields by name, so the leaves are matched by path."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(run)
    }
    return jax.tree.map_with_path(
        lambda path, _: leaves[jax.tree_util.keystr(path[:-1], simple=True, separator="/")],
        nnx_tree(tx),
    )


def save(folder, tx, run):
    folder.mkdir()
    (folder / "msgpack").write_bytes(flax.serialization.to_bytes(run))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", run)
        checkpointer.save(folder / "nnx", as_nnx(tx, run))


def load(folder, tx, kind):
    fresh = start(), tx.init(start())
    if kind == "msgpack":
        return flax.serialization.from_bytes(fresh, (folder / kind).read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        if kind == "orbax":
            return checkpointer.restore(folder / kind, fresh)
        params, opt_state = checkpointer.restore(folder / kind, nnx_tree(tx))
    wrapper = nnx.Optimizer(Weights(), tx, wrt=nnx.Param)
    nnx.update(wrapper, {"opt_state": opt_state})
    leaves = jax.tree.leaves((params, wrapper.opt_state))
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


if __name__ == "__main__":
    for name in METHODS:
        folder, tx = Path(sys.argv[1]) / name, optimizer(name)
        step, steps = jax.jit(step_function(tx)), range(int((folder / "t").read_text()), STEPS)
        for kind in FORMATS:
            run = loop(step, *jax.device_get(load(folder, tx, kind)), steps)
            np.savez(folder / f"{kind}.npz", *jax.tree.leaves(run))
