"""States saved by earlier commits. Never write these files again: add a format beside them."""

import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util

import ctagd_optax as co
from tests.conformance.checkpoints import Weights
from tests.conformance.methods import STEPS, every_method, loop, optimizer, start, step_function
from tests.conformance.save_states import SAVED_AT
from tests.driving import assert_close

SAVED = Path(__file__).parent / "saved"
OLD_CENTROID = SAVED / "format-1" / "centroid_newton.msgpack"


def template(tx):
    return {"run": (start(), tx.init(start())), "outcome": (start(), start())}


def resumed(tx, run):
    params, state = loop(jax.jit(step_function(tx)), *run, range(SAVED_AT, STEPS))
    return params, co.eval_params(state, params)


@every_method
def test_a_saved_state_resumes_to_the_same_end(name):
    tx, newest = optimizer(name), max(SAVED.glob(f"format-*/{name}.msgpack"))
    saved = flax.serialization.from_bytes(template(tx), newest.read_bytes())
    assert_close(resumed(tx, saved["run"]), saved["outcome"], 1e-4)


def upgraded_centroid():
    tx, data = optimizer("centroid_newton"), OLD_CENTROID.read_bytes()
    restored = co.upgrade_state(lambda old: flax.serialization.from_bytes(old, data), template(tx))
    return tx, restored


def test_an_upgraded_state_is_whole_and_trains_on():
    tx, restored = upgraded_centroid()
    before = traverse_util.flatten_dict(
        flax.serialization.msgpack_restore(OLD_CENTROID.read_bytes())
    )
    after = traverse_util.flatten_dict(flax.serialization.to_state_dict(restored))
    assert len(before) > 20
    for path, leaf in before.items():
        np.testing.assert_array_equal(after[path], leaf, strict=True)
    _, answer = resumed(tx, restored["run"])
    assert optax.tree.norm(answer) < 0.15 * optax.tree.norm(start())


def test_an_old_pickle_is_upgraded_and_says_so_until_then():
    tx, restored = upgraded_centroid()
    data = (SAVED / "format-1" / "centroid_newton.pickle").read_bytes()
    assert_close(co.upgrade_state(lambda _: pickle.loads(data), template(tx)), restored, 0)
    params, old = pickle.loads(data)["run"]
    for use in (lambda: tx.update(params, old, params), lambda: co.eval_params(old, params)):
        with pytest.raises(ValueError, match="upgrade_state"):
            use()


def test_an_old_nnx_checkpoint_is_upgraded(tmp_path):
    tx, restored = upgraded_centroid()
    old = flax.serialization.msgpack_restore(OLD_CENTROID.read_bytes())["run"]["1"]
    old = traverse_util.unflatten_dict(traverse_util.flatten_dict(old))  # NNX omits empty states.
    wrapper = nnx.Optimizer(Weights(), tx, wrt=nnx.Param)

    def restore(opt_state):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "old", jax.tree.map(lambda leaf: {"value": leaf}, old))
            nnx.update(opt_state, checkpointer.restore(tmp_path / "old", nnx.state(opt_state)))
        return opt_state

    wrapper.opt_state = co.upgrade_state(restore, wrapper.opt_state)
    assert_close(jax.tree.leaves(wrapper.opt_state), jax.tree.leaves(restored["run"][1]), 0)
