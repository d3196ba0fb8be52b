"""States saved by earlier commits. Never write these files again: add a format beside them.

`every_stage.msgpack` holds runs that were stopped at each kind of update.
"""

import functools
import pickle
from pathlib import Path

import chex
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
OLD_FILES = [*sorted(SAVED.glob("format-1/*.msgpack")), SAVED / "format-2/centroid_newton.msgpack"]
STAGES = {
    f"{path.parent.name} {case}": data
    for path in sorted(SAVED.glob("format-*/every_stage.msgpack"))
    for case, data in flax.serialization.msgpack_restore(path.read_bytes()).items()
}
# These take other steps than they did, so their old runs end elsewhere.
REBUILT = ("averaged", "ctagd", "curvature_tuned", "centroid_newton", "adaptive_vr", "anytime_vr")


def template(name, **more):
    return {"run": (start(), optimizer(name).init(start())), "outcome": (start(), start()), **more}


def upgraded(data, target):
    return co.upgrade_state(lambda old: flax.serialization.from_bytes(old, data), target)


@functools.cache
def compiled_step(name, **changes):
    return jax.jit(step_function(optimizer(name, **changes if name == "adaptive_vr" else {})))


def resumed(name, run, t=SAVED_AT):
    params, state = loop(compiled_step(name), *run, range(t, STEPS))
    return params, co.eval_params(state, params)


def assert_trains_on(name, saved, t=SAVED_AT):
    chex.assert_trees_all_equal_shapes_and_dtypes(saved["run"], template(name)["run"])
    if name not in REBUILT:
        assert_close(resumed(name, saved["run"], t), saved["outcome"], 1e-4)
    else:  # With time to find its scale anew.
        params, state = loop(compiled_step(name, budget=400), *saved["run"], range(300))
        answer = co.eval_params(state, params)
        assert optax.tree.norm(answer) < 0.1 * optax.tree.norm(start())


@every_method
def test_a_state_of_the_newest_format_resumes_to_the_same_end(name):
    data = max(SAVED.glob(f"format-*/{name}.msgpack")).read_bytes()
    saved = flax.serialization.from_bytes(template(name), data)
    assert_close(resumed(name, saved["run"]), saved["outcome"], 1e-4)
    chex.assert_trees_all_equal(upgraded(data, template(name)), saved)


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_an_old_state_is_upgraded_and_trains_on(path):
    assert_trains_on(path.stem, upgraded(path.read_bytes(), template(path.stem)))


@pytest.mark.parametrize("case", STAGES)
def test_an_old_state_of_any_stage_gives_the_same_answer(case):
    _, name, t = case.split()
    saved = upgraded(STAGES[case], template(name, answer=start()))
    params, state = saved["run"]
    assert_close(co.eval_params(state, params), saved["answer"])
    assert_trains_on(name, saved, int(t))


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_old_pickles_are_upgraded(folder):
    data = (SAVED / folder / "every_method.pickle").read_bytes()
    names = {path.stem for path in OLD_FILES} if folder == "format-2" else {*REBUILT, "ctagd-paper"}
    saved = co.upgrade_state(lambda _: pickle.loads(data), {name: template(name) for name in names})
    for name in names:
        assert_trains_on(name, saved[name])


def test_a_pickle_of_format_1_is_upgraded():
    path, target = SAVED / "format-1" / "centroid_newton.pickle", template("centroid_newton")
    expected = upgraded(path.with_suffix(".msgpack").read_bytes(), target)
    assert_close(co.upgrade_state(lambda _: pickle.loads(path.read_bytes()), target), expected, 0)


@pytest.mark.parametrize("folder", ["format-1", "format-3"])
@pytest.mark.parametrize("name", ["centroid_newton", "anytime_vr"])
def test_old_orbax_checkpoints_are_upgraded_under_nnx_and_from_shapes(name, folder, tmp_path):
    data = (SAVED / folder / f"{name}.msgpack").read_bytes()
    expected = jax.tree.leaves(upgraded(data, template(name))["run"][1])
    old = flax.serialization.msgpack_restore(data)["run"]["1"]
    kept = {path: x for path, x in traverse_util.flatten_dict(old).items() if x is not None}
    old = traverse_util.unflatten_dict(kept)  # NNX omits empty states.
    wrapper = nnx.Optimizer(Weights(), optimizer(name), wrt=nnx.Param)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "nnx", jax.tree.map(lambda leaf: {"value": leaf}, old))
        checkpointer.wait_until_finished()

        def restore(opt_state):
            nnx.update(opt_state, checkpointer.restore(tmp_path / "nnx", nnx.state(opt_state)))
            return opt_state

        assert_close(jax.tree.leaves(co.upgrade_state(restore, wrapper.opt_state)), expected, 0)

    shapes = jax.eval_shape(lambda: template(name))
    assert_close(jax.tree.leaves(upgraded(data, shapes)["run"][1]), expected, 0)


def test_an_old_state_that_pmap_stacked_is_upgraded():
    def stacked(tree):
        return jax.tree.map(lambda leaf: np.stack([leaf, leaf]), tree)

    data, target = OLD_FILES[-1].read_bytes(), template("centroid_newton")
    both = flax.serialization.msgpack_serialize(stacked(flax.serialization.msgpack_restore(data)))
    assert_close(upgraded(both, stacked(target)), stacked(upgraded(data, target)), 1e-6)


def test_a_checkpoint_of_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="fits no release"):
        upgraded(OLD_FILES[-1].read_bytes(), template("anytime_vr"))
