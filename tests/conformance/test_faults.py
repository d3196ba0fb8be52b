import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from ctagd_optax.common.drops import PATIENCE
from tests.conformance.methods import (
    METHODS,
    PASS_ON_BAD_GRADIENTS,
    STEPS,
    every_method,
    gradient,
    optimizer,
    outcome,
    plain_outcome,
    start,
)
from tests.driving import assert_close, run

INT32_MAX = 2**31 - 1
BAD_ARGUMENTS = {
    "steps_per_epoch": [1, 2.5, 2**31, 10**30, "10", None, [3]],
    "budget": [5, 6.5, 2**31, True],
    "quantile": [-0.1, 1.1, np.nan],
    "min_curvature": [0, -1, 1e9],
    "max_curvature": [np.nan],
    "learning_rate": [-1, np.nan, jnp.array(-1.0)],
    "newton_rate": [-1, np.nan],
    "weight_decay": [-1],
    "momentum": [-0.1, 1.5],
    "beta": [-0.1, 2],
    "eps": [-1],
    "step_scale": [0, -1.0, np.inf],
    "b1": [-0.1, 1],
    "b2": [1.0, np.nan],
    "b3": [2],
    "slow_weight": [-1],
    "curvature_power": [-1, 2],
    "turn_every": [0, 1.5],
    "stacked_axes": [-1, 0.5],
    "pull": [1, -0.1],
    "weight_power": [-1, 9],
    "trust_radius": [0],
    "weight": [-1],
    "variant": ["fast"],
    "gradient": ["first"],
    "key": [1.5, None, "0", np.arange(3)],
    "base": [optax.adam],
}


@every_method
def test_bad_arguments_are_named_when_it_is_built(name):
    method = METHODS[name]
    for argument in BAD_ARGUMENTS.keys() & method.factory.__annotations__.keys():
        for value in BAD_ARGUMENTS[argument]:
            with pytest.raises(ValueError, match=f"`{argument}` must be") as error:
                method(**{argument: value})
            assert repr(value) in str(error.value)


@every_method
def test_bad_trees_are_named_at_trace_time(name):
    tx, params = optimizer(name), start()
    state = tx.init(params)
    with pytest.raises(ValueError, match="params"):
        tx.update(params, state)
    with pytest.raises(ValueError, match="structure"):
        tx.update({"w": params["w"]}, state, params)
    with pytest.raises(ValueError, match="shape"):
        tx.update(params | {"b": jnp.ones((2, 8))}, state, params)
    with pytest.raises(ValueError, match=r"split_real_and_imaginary.*conjugate"):
        tx.init(jnp.ones(2, jnp.complex64))
    with pytest.raises(ValueError, match="masked"):
        tx.init(jnp.ones(2, jnp.int32))


def test_a_traced_budget():
    with pytest.raises(ValueError, match="static_args"):
        jax.jit(lambda budget: co.adaptive_vr(budget, 0).init(0.0))(10)


def test_accessors_that_a_state_cannot_answer():
    adam, ours = optax.adam(0.1).init(start()), co.anytime_vr(0).init(start())
    with pytest.raises(ValueError, match="no curvature"):
        co.curvature(ours, start())
    with pytest.raises(ValueError, match="no particular sample"):
        co.sample_key(adam)
    with pytest.raises(ValueError, match="one group's state"):
        co.sample_index((ours, ours))
    with pytest.raises(ValueError, match="`params` lacks"):
        co.eval_params(ours, {"w": start()["w"]})
    assert co.diagnostics(adam) == {}


def test_storm_alone_needs_the_promise():
    tx = co.normalized_storm(0.1, 0.1)
    with pytest.raises(ValueError, match="batch_step"):
        tx.update(start(), tx.init(start()), start())


@functools.cache
def scaled_run(name):
    """A compiled run in which gradient t is multiplied by `factors[t]`."""
    tx = optimizer(name)
    if name in PASS_ON_BAD_GRADIENTS:
        guard = optax.chain(optax.zero_nans(), optax.clip(1.0), optax.sgd(0.05))
        tx = (
            optax.chain(guard, METHODS[name]())
            if name == "reservoir"
            else METHODS[name](base=guard)
        )

    @jax.jit
    def scaled(factors):
        def grad_fn(params, t, _):
            return jax.tree.map(lambda g, f: g * f[t], gradient(params, t), factors)

        params, state, path = run(tx, grad_fn, start(), STEPS)
        return (params, co.eval_params(state, params)), state, path

    return lambda factors: scaled(
        factors if isinstance(factors, dict) else dict.fromkeys("bsw", factors)
    )


@every_method
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_gradient_at_any_step_spoils_nothing(name, bad):
    ones = np.ones(STEPS, np.float32)
    for t in range(STEPS - 12 if "adaptive" in name else STEPS):
        spoiled = np.where(np.arange(STEPS) == t, np.float32(bad), ones)
        (_, answer), state, path = scaled_run(name)({"b": spoiled, "s": ones, "w": ones})
        chex.assert_tree_all_finite((answer, state, path))
        if name != "reservoir":
            assert co.diagnostics(state)["dropped"] == 1
        if not name.endswith(("_vr-paper", "reservoir")):  # Those answer with a random iterate.
            assert optax.tree.norm(answer) < 0.85 * optax.tree.norm(start())


@every_method
@pytest.mark.parametrize("factor", [0.0, np.nan, 1e-35])
def test_no_usable_gradient(name, factor):
    result, state, _ = scaled_run(name)(np.full(STEPS, factor, np.float32))
    chex.assert_tree_all_finite((result, state))
    if name != "ctagd" and factor != 1e-35:  # Its weight decay moves them.
        assert_close(result, (start(), start()), 1e-6)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in PASS_ON_BAD_GRADIENTS])
def test_a_run_whose_gradients_stay_bad_fails_visibly(name):
    def grad_fn(params, t, _):
        return optax.tree.scale(jnp.where(t < 9, 1, jnp.nan), gradient(params, t))

    def is_finite(state, params):
        return [jnp.isfinite(x["w"]).all() for x in (params, co.eval_params(state, params))]

    tx = optimizer(name, **{"budget": 500} if "adaptive" in name else {})
    for finite in run(tx, grad_fn, start(), 9 + PATIENCE + 3, is_finite).seen:
        assert finite[: 9 + PATIENCE].all()
        assert not finite[-1]


@every_method
def test_frozen_entries_are_left_alone_whatever_they_hold(name):
    def grad_fn(params, t, _):
        return gradient({"w": params["w"]}, t) | {"frozen": jnp.zeros(4)}

    tx = optimizer(name, **{"weight_decay": 0.0} if name == "ctagd" else {})
    train = jax.jit(lambda frozen: outcome(tx, grad_fn, {"w": start()["w"], "frozen": frozen}))
    odd = jnp.array([-jnp.inf, jnp.nan, 1e30, 0.0])
    if name in ("reservoir", "eigentune"):  # One skips such a point; in the other 0·∞ is the decay.
        odd = jnp.nan_to_num(odd)
    for found, expected in zip(train(odd), train(jnp.ones(4)), strict=True):
        np.testing.assert_array_equal(found["frozen"], odd)
        assert_close(found["w"], expected["w"], 1e-6)


@pytest.mark.parametrize("name", [name for name in METHODS if "ctagd" not in name])
def test_gradients_near_the_float32_limit(name):
    """Plain SGD steps of that size would overflow the params themselves."""
    result, state, _ = scaled_run(name)(np.full(STEPS, 1e37, np.float32))
    chex.assert_tree_all_finite((result, state))
    assert co.diagnostics(state).get("dropped", 0) == 0
    if name != "curvature_tuned":  # The rest do not depend on the gradients' scale.
        assert_close(result, scaled_run(name)(np.full(STEPS, 1e12, np.float32))[0], 1e-3)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "ctagd"])
def test_unused_rows_stay_where_they_are(name):
    ones = np.ones(STEPS, np.float32)
    result, _, _ = scaled_run(name)({"b": 0 * ones, "s": ones, "w": ones})
    assert_close([each["b"] for each in result], [start()["b"]] * 2, 1e-6)


@every_method
def test_weights_replaced_after_init(name):
    tx = optimizer(name)
    state = tx.init(optax.tree.full_like(start(), 9.0))
    assert_close(co.eval_params(state, start()), start(), 0)
    assert_close(outcome(tx, state=state), plain_outcome(name), 1e-6)


def with_counters(state, value, names):
    def change(path, leaf):
        return jnp.full_like(leaf, value) if getattr(path[-1], "name", None) in names else leaf

    return jax.tree.map_with_path(change, state)


@pytest.mark.parametrize(
    "name", [name for name in METHODS if not name.startswith(("adaptive", "av"))]
)
def test_counters_stop_at_the_int32_limit(name):
    tx = optimizer(name)
    params, state, _ = run(tx, gradient, start(), 7)
    state = with_counters(state, INT32_MAX - 9, {"updates", "gradients", "number", "epoch"})
    params, state, _ = run(tx, gradient, params, STEPS, state=state)
    counters = [x for x in jax.tree.leaves(state) if x.dtype == jnp.int32]
    assert max(counters) == INT32_MAX
    assert min(counters) >= -1
    chex.assert_tree_all_finite((params, state))


@pytest.mark.parametrize("variant", ["paper", "practical"])
def test_the_largest_budget_ends_on_time(variant):
    tx = co.adaptive_vr(INT32_MAX, 0, variant=variant)
    params, state, _ = run(tx, lambda p, *_: p, jnp.ones(2), 4)
    n, b = 536_540_766, 660_291
    end = 4 * n - 1 + 2 * b if variant == "paper" else INT32_MAX
    state = with_counters(state, end - 3, {"gradients"})
    if variant == "paper":
        state = state._replace(stage=jnp.int32(co.Stage.VALIDATE))
    done = run(tx, lambda p, *_: p, params, 5, lambda s, _: co.diagnostics(s)["done"], state).seen
    assert done.tolist() == [False, False, True, True, True]


@pytest.mark.long_run
@pytest.mark.parametrize("variant", ["paper", "practical"])
def test_an_epoch_whose_weights_pass_int32(variant):
    hessian, steps = jnp.array([0.5, 2.0]), 70_000
    tx = co.ctagd(0.1, steps, variant=variant)

    def wobble(updates, params):  # Keeps the weights moving, so that every step gives a secant.
        return -2 * params

    tx = optax.chain(tx, optax.stateless(wobble))
    params, state, _ = run(tx, lambda x, t, _: hessian * x, jnp.ones(2), steps)
    assert_close(co.curvature(state, params), hessian, 1e-3)
    assert co.diagnostics(state)["epoch"] == 1
