import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.conformance.methods import (
    METHODS,
    STEPS,
    every_method,
    gradient,
    optimizer,
    outcome,
    plain_outcome,
    start,
    trainable,
)
from tests.driving import assert_close, run


def test_the_suite_covers_every_public_transformation():
    public = [getattr(co, name) for name in co.__all__]
    returns = optax.GradientTransformationExtraArgs
    factories = {f for f in public if f.__annotations__.get("return") is returns}
    assert factories == {method.factory for method in METHODS.values()}


@every_method
def test_trains(name):
    params, answer = plain_outcome(name)
    assert optax.tree.norm(params if name == "reservoir" else answer) < 0.85 * optax.tree.norm(
        start()
    )


@every_method
def test_chain_with_clipping_and_decay_before_and_a_projection_after(name):
    def project(params):
        return jax.tree.map(lambda x: optax.projections.projection_box(x, 0.25, 1.0), params)

    def projected(updates, params):
        return optax.tree.sub(project(optax.apply_updates(params, updates)), params)

    before = optax.chain(optax.clip(0.6), optax.add_decayed_weights(0.1))
    chained = outcome(optax.chain(before, optimizer(name), optax.stateless(projected)))

    tx = optimizer(name)

    def by_hand(carry, t):
        params, state = carry
        grads = jax.tree.map(lambda g, p: g.clip(-0.6, 0.6) + 0.1 * p, gradient(params, t), params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, projected(updates, params)), state), None

    params, state = jax.lax.scan(by_hand, (start(), tx.init(start())), jnp.arange(STEPS))[0]
    assert_close(chained, (params, co.eval_params(state, params)), 1e-4)
    assert min(leaf.min() for leaf in jax.tree.leaves(chained)) >= 0.25 - 1e-6


@every_method
def test_partition_with_several_of_ours_an_empty_group_and_adam(name):
    groups = {"ours": optimizer(name), "empty": optimizer(name), "adam": optax.adam(0.1)}
    groups["other"] = co.adagrad_norm(0.3)
    tx = optax.partition(groups, {"ours": "ours", "other": "other", "adam": "adam"})
    params = {"ours": start(), "other": start(), "adam": start()}
    params, state, _ = run(
        tx, lambda ps, t, _: {k: gradient(p, t) for k, p in ps.items()}, params, STEPS
    )
    answer = co.eval_params(state, params)
    assert_close((params["ours"], answer["ours"]), plain_outcome(name), 1e-4)
    assert_close(answer["adam"], params["adam"], 0)
    assert {key.split("/")[0] for key in co.diagnostics(state)} == {"ours", "empty", "other"}
    chex.assert_tree_all_finite(state)


@every_method
def test_masked_inside_apply_if_finite_with_unknown_extra_arguments(name):
    def sometimes_bad(params, t, _):
        grads = gradient(params["in"], t - t // 3)
        return {
            "in": optax.tree.scale(jnp.where(t % 3 == 2, jnp.nan, 1), grads),
            "out": jnp.zeros(2),
        }

    tx = optax.apply_if_finite(optax.masked(optimizer(name), {"in": True, "out": False}), 5)
    params, answer = outcome(
        tx,
        sometimes_bad,
        {"in": start(), "out": jnp.ones(2)},
        STEPS * 3 // 2,
        extra=lambda t: {"value": 1.0, "unheard_of": t},
    )
    assert_close((params["in"], answer["in"]), plain_outcome(name), 1e-4)
    assert_close(answer["out"], np.ones(2), 0)


@every_method
def test_multi_steps_outside(name):
    def micro_batch(params, t, _):
        return jax.tree.map(lambda g: g + jnp.where(t % 2, 0.125, -0.125), gradient(params, t // 2))

    tx = optax.MultiSteps(optimizer(name), 2)
    assert_close(outcome(tx, micro_batch, steps=2 * STEPS), plain_outcome(name), 2e-3)


@pytest.mark.parametrize("wrap", [co.curvature_tuned, co.centroid_newton, co.averaged])
@pytest.mark.parametrize("k", [2, 3])
def test_multi_steps_as_the_base_keeps_the_gain(wrap, k):
    """CT-AGD must speed up a rate that is too low, and the averages must quiet one too high."""
    rate, noise = (0.002, 0) if wrap is co.curvature_tuned else (0.5, 1)

    def grad_fn(x, t, _):
        return 0.5 * x + noise * jax.random.normal(jax.random.key(t), x.shape)

    def error(tx):
        return jnp.sum(outcome(tx, grad_fn, jnp.ones(50), 600 * k)[1] ** 2)

    base = optax.MultiSteps(optax.sgd(rate), k)
    assert error(wrap(base) if wrap is co.averaged else wrap(base, 20 * k)) < 0.75 * error(base)


@every_method
def test_inject_hyperparams(name):
    method = METHODS[name]
    static = [key for key in ("budget", "base", "direction") if key in method.arguments]
    wrong = method.arguments | {method.tunable: 0.77}
    tx = trainable(name, optax.inject_hyperparams(method.factory, static_args=static)(**wrong))
    right = jnp.float32(method.arguments[method.tunable])
    state = tx.init(start())
    (state if hasattr(state, "hyperparams") else state[1]).hyperparams[method.tunable] = right
    assert_close(outcome(tx, state=state), plain_outcome(name), 1e-4)


@every_method
def test_map_params_reaches_every_buffer_and_nothing_else(name):
    tx, params = optimizer(name), {"a": jnp.ones((3, 7)), "b": jnp.ones((3, 7))}
    state = tx.init(params)
    marked = optax.tree.map_params(tx, lambda _: "param", state)
    for leaf, mark in zip(jax.tree.leaves(state), jax.tree.leaves(marked), strict=True):
        assert isinstance(mark, str) == (leaf.shape == (3, 7))


@pytest.mark.parametrize("wrap", [co.curvature_tuned, co.centroid_newton])
def test_reduce_on_plateau_in_the_base_gets_its_value(wrap):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=9)
    with_plateau = outcome(
        wrap(optax.chain(optax.sgd(0.05), plateau), 5), extra=lambda _: {"value": 1.0}
    )
    assert_close(with_plateau, outcome(wrap(optax.sgd(lambda t: 0.05 * 0.5 ** (t // 9)), 5)), 1e-4)


@every_method
def test_reduce_on_plateau_after(name):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=20)
    result = outcome(optax.chain(optimizer(name), plateau), extra=lambda _: {"value": 1.0})
    by_schedule = optax.scale_by_schedule(lambda t: 0.5 ** (t // 20))
    assert_close(result, outcome(optax.chain(optimizer(name), by_schedule)), 1e-4)


@every_method
def test_complex_leaves_once_split(name):
    def join(params):
        return {"z": jax.lax.complex(params["w"], -params["w"])}

    def real_gradient(params, t, _):
        return {k: gradient({"w": x}, t)["w"] for k, x in params.items()}

    def complex_gradient(params, t, _):
        parts = real_gradient({"re": params["z"].real, "im": params["z"].imag}, t, None)
        return {"z": jax.lax.complex(parts["re"], parts["im"])}

    tx, z = optimizer(name), join(start())
    split = outcome(optax.contrib.split_real_and_imaginary(tx), complex_gradient, z, 12)
    real = outcome(tx, real_gradient, {"re": z["z"].real, "im": z["z"].imag}, 12)
    for found, expected in zip(split, real, strict=True):
        assert_close({"re": found["z"].real, "im": found["z"].imag}, expected, 1e-4)


@pytest.mark.parametrize("name", ["eigentune", "ctagd"])
def test_multi_steps_that_skips_bad_micro_batches_loses_only_those(name):
    def grad_fn(params, t, _):
        return optax.tree.scale(jnp.where(t == 5, jnp.nan, 1), gradient(params, t))

    tx = optax.MultiSteps(optimizer(name), 2, should_skip_update_fn=optax.skip_not_finite)
    params, state, _ = run(tx, grad_fn, start(), 21)
    chex.assert_tree_all_finite(params)
    assert (state.gradient_step, co.diagnostics(state)["dropped"]) == (10, 0)
