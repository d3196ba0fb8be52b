"""Eigentune's states of format 3."""

import functools
import pickle

import chex
import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ctagd_optax as co
from tests.conformance.checkpoints import Weights
from tests.conformance.methods import IN_A_BASIS, optimizer, start
from tests.conformance.test_saved_states import SAVED, resumed, template, upgraded
from tests.driving import assert_close
from tests.eigenbasis import old_run

SMALL = (SAVED / "format-3" / "eigentune.msgpack").read_bytes()


def target():
    return old_run.start(), old_run.TX.init(old_run.start()), np.zeros(old_run.LATER, np.float32)


@functools.cache
def network():
    """As it was saved, and upgraded."""
    data, loaded = (SAVED / "format-3" / "network.pickle").read_bytes(), []
    new = co.upgrade_state(lambda _: loaded.append(pickle.loads(data)) or loaded[-1], target())
    return loaded[-1], new


def test_a_network_trains_on_with_no_jump_in_its_loss():
    params, state, expected = network()[1]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, target()[1])
    losses = old_run.trained(params, state, old_run.SAVED_AT, old_run.LATER).seen
    never_stopped = old_run.trained(old_run.start(), None, 0, old_run.SAVED_AT + old_run.LATER).seen
    assert losses.max() < 1.25 * never_stopped[old_run.SAVED_AT :].max()
    assert (
        losses.max() < old_run.trained(params, None, old_run.SAVED_AT, old_run.LATER).seen.max() / 5
    )
    assert losses[-20:].mean() < 1.5 * expected[-20:].mean()


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_a_template_fits_named_stacks(library, tmp_path):
    old, expected = network()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", old)
        checkpointer.wait_until_finished()
        restore = {
            "orbax": functools.partial(checkpointer.restore, tmp_path / "old"),
            "flax": lambda x: flax.serialization.from_bytes(x, flax.serialization.to_bytes(old)),
        }
        assert_close(co.upgrade_state(restore[library], target()), expected, 0)


@pytest.mark.parametrize("name", IN_A_BASIS)
def test_a_run_ends_about_where_it_did(name):
    saved = upgraded((SAVED / "format-3" / f"{name}.msgpack").read_bytes(), template(name))
    assert co.diagnostics(saved["run"][1])["updates"] == 27
    ends = resumed(name, saved["run"])[0], saved["outcome"][0], saved["run"][0]
    ours, old, before = map(optax.tree.norm, ends)
    assert before - ours > 0.8 * (before - old)


def test_under_nnx_from_shapes_stacked_by_pmap_and_on_a_mesh():
    def stacked(tree):
        return jax.tree.map(lambda leaf: np.stack([leaf, leaf]), tree)

    fresh, old = template("eigentune"), flax.serialization.msgpack_restore(SMALL)
    expected = upgraded(SMALL, fresh)
    assert_close(upgraded(SMALL, jax.eval_shape(lambda: fresh)), expected, 0)
    both = flax.serialization.msgpack_serialize(stacked(old))
    assert_close(upgraded(both, stacked(fresh)), stacked(expected))

    mesh = jax.make_mesh((8,), ("x",))
    params = {
        k: jax.device_put(x, NamedSharding(mesh, P(*["x"][: x.ndim]))) for k, x in start().items()
    }
    sharded = upgraded(SMALL, fresh | {"run": (params, optimizer("eigentune").init(params))})
    assert_close(sharded, expected)
    assert sharded["run"][1][0].means["float32_R16_C8"].slow.addressable_data(0).shape == (1, 2, 8)

    def restore(opt_state):
        state, flat = nnx.state(opt_state), traverse_util.flatten_dict(old["run"]["1"], sep="/")
        names = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
        nnx.update(opt_state, jax.tree.map_with_path(lambda path, _: flat[names(path[:-1])], state))
        return opt_state

    wrapper = nnx.Optimizer(Weights(), optimizer("eigentune"), wrt=nnx.Param)
    found = co.upgrade_state(restore, wrapper.opt_state)
    assert jax.tree.structure(found) == jax.tree.structure(wrapper.opt_state)
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected["run"][1]), 0)
