import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import ctagd_optax as co
from tests.conformance.methods import (
    IN_A_BASIS,
    METHODS,
    STEPS,
    every_method,
    gradient,
    loop,
    optimizer,
    outcome,
    plain_outcome,
    start,
    step_function,
)
from tests.driving import assert_close, run


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


@every_method
def test_one_compilation_with_donation_and_strict_promotion(name):
    tx = optimizer(name)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        chex.clear_trace_counter()
        step = jax.jit(chex.assert_max_traces(step_function(tx), n=1), donate_argnums=(0, 1))
        params = start()
        params, state = loop(step, params, tx.init(params))
        answer, scalars = jax.jit(lambda s, p: (co.eval_params(s, p), co.diagnostics(s)))(
            state, params
        )
    assert_close((params, answer), plain_outcome(name), 1e-4)
    assert {leaf.shape for leaf in scalars.values()} == {()}


@every_method
def test_no_recompiling_without_jit(name, caplog):
    tx = optimizer(name)
    step = step_function(tx)
    params, state = loop(step, start(), tx.init(start()), range(2))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        params, state = loop(step, params, state, range(2, STEPS))
    assert not caplog.records
    assert_close((params, co.eval_params(state, params)), plain_outcome(name), 1e-4)


@every_method
@pytest.mark.parametrize("x64", [False, True])
def test_types_are_stable_and_sums_are_wide(name, x64, request):
    if x64:
        request.getfixturevalue("float64")
    dtypes = ["bfloat16", "float16", "float32", *["float64"] * x64]
    params = {dtype: jnp.ones((i + 5, 3), dtype) for i, dtype in enumerate(dtypes)}
    tx = optimizer(name)
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state, params)
    assert types(after) == types(state)
    assert types(updates) == types(jax.eval_shape(co.eval_params, state, params)) == types(params)
    if "base" not in METHODS[name].arguments:
        for leaf in jax.tree.leaves(state):
            assert leaf.ndim < 2 or leaf.dtype.itemsize >= 4
            if leaf.shape in [x.shape for x in params.values()]:
                assert leaf.dtype == ("float64" if len(leaf) == 8 else "float32")


@every_method
def test_updates_have_the_wider_dtype(name):
    tx, params = optimizer(name), start(jnp.bfloat16)
    updates, _ = jax.eval_shape(tx.update, start(), tx.init(params), params)
    assert types(updates) == types(start())


@every_method
def test_trains_a_mixed_tree(name, float64):
    params = {
        k: start(dtype)[k]
        for k, dtype in zip("bsw", ("float16", "float64", "bfloat16"), strict=True)
    }
    params, state, _ = run(optimizer(name), gradient, params, STEPS)
    chex.assert_tree_all_finite(state)
    answer = params if name == "reservoir" else co.eval_params(state, params)
    assert optax.tree.norm(optax.tree.cast(answer, float)) < 0.85 * optax.tree.norm(start())


@pytest.mark.parametrize(
    "name", ["averaged", *(name for name in METHODS if "_vr" in name and "rms" not in name)]
)
def test_steps_below_the_resolution_of_bfloat16_add_up(name):
    changes = {"budget": 2000} if "adaptive" in name else {}
    if name == "averaged":
        changes["base"] = optax.sgd(2**-13)
    elif "paper" in name:  # The default variants start far below it by themselves.
        changes["step_scale"] = 2e-3
    tx = optimizer(name, **changes)
    narrow, wide = (
        outcome(tx, lambda p, *_: jnp.sign(p - 0.5), jnp.ones(1, dtype), 2000)[1]
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    assert wide < 0.99
    assert_close(narrow, wide, 2**-8)


@every_method
def test_vmap_over_keys_and_hyperparameters(name):
    method = METHODS[name]
    value = method.arguments[method.tunable]

    def sweep(key, value):
        keys = {"key": key} if "key" in method.arguments else {}
        return outcome(optimizer(name, **keys, **{method.tunable: value}))

    keys = jax.vmap(jax.random.key)(jnp.array([5, 1]))
    lanes = jax.vmap(sweep)(keys, jnp.array([value / 2, value]))
    other, same = (jax.tree.map(lambda leaf, i=i: leaf[i], lanes) for i in range(2))
    assert_close(same, plain_outcome(name), 1e-4)
    assert not np.allclose(other[1]["w"], same[1]["w"])


@every_method
def test_lowers_for_tpu_and_cuda_without_callbacks(name):
    tx = optimizer(name)
    exported = export.export(jax.jit(step_function(tx)), platforms=["tpu", "cuda"])
    text = exported(start(), tx.init(start()), 0).mlir_module()
    assert "stablehlo." in text
    assert "custom_call" not in text


# On a CPU; the rest need about one.
TEMPORARY_COPIES = dict.fromkeys(IN_A_BASIS, 13) | {"anytime_vr-paper": 2, "normalized_storm": 3}
TEMPORARY_COPIES |= dict.fromkeys(["adaptive_vr", "anytime_vr", "anytime_vr-rms"], 2)


def compiled_update(name, params, batched=lambda function: function):
    # A gradient that an earlier link computes, as weight decay does, is stored on top of this.
    tx = optimizer(name, **{"weight_decay": 0.0} if name == "ctagd" else {})

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(batched(tx.init), params)
    return jax.jit(batched(step), donate_argnums=(0, 1)).lower(params, state, params).compile()


@every_method
@pytest.mark.parametrize("lanes", [(), (4,)], ids=["plain", "vmap"])
def test_an_update_has_a_bounded_scratch_space(name, lanes):
    params = [jax.ShapeDtypeStruct((*lanes, 256, 256), jnp.float32)] * 4
    compiled = compiled_update(name, params, *[jax.vmap] * len(lanes))
    memory = compiled.memory_analysis()
    copies = memory.temp_size_in_bytes / sum(4 * leaf.size for leaf in params)
    allowed = max(TEMPORARY_COPIES.get(name, 1.25), 2 * len(lanes))  # Lanes choose between copies.
    assert copies < allowed + 0.05  # The rest is scalars and partial sums.
    # Every buffer is overwritten in place, so none is allocated anew.
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 4096


@pytest.mark.parametrize("name", ["eigentune", "averaged"])
def test_grad_through_a_run_matches_a_finite_difference(name, float64):
    @jax.jit
    def final_loss(scale):
        first = optax.tree.scale(scale, start(jnp.float64))
        return optax.tree.norm(outcome(optimizer(name), params=first)[1])

    difference = (final_loss(1 + 1e-7) - final_loss(1 - 1e-7)) / 2e-7
    assert float(jax.grad(final_loss)(1.0)) == pytest.approx(float(difference), rel=1e-3)


@every_method
def test_init_from_shapes(name):
    tx = optimizer(name)
    chex.assert_trees_all_equal(tx.init(jax.eval_shape(start)), tx.init(start()))
