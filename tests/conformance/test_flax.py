"""Flax linen and Flax NNX, each against the same network in a plain loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import ctagd_optax as co
from tests.conformance.methods import STEPS, every_method, optimizer
from tests.driving import assert_close

RNG = np.random.default_rng(0)
INPUTS = np.float32(RNG.normal(2, 3, (STEPS, 16, 3)))
TOLERANCE = 2e-3


def error(outputs, x):
    return jnp.mean((outputs - jnp.sin(x[:, :1])) ** 2)


def plain_loop(tx, loss, params, rest, shared):
    """`loss(params, rest, t)` returns the loss and the new `rest`. Repeats a batch if `shared`."""

    @jax.jit
    def update(params, state, rest, t):
        grads, rest = jax.grad(loss, has_aux=True)(params, rest, t)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, rest

    state = tx.init(params)
    for t in range(STEPS):
        sample = co.sample_index(state) if shared else None
        params, state, after = update(params, state, rest, t)
        if shared and co.sample_index(state) == sample:
            params, state, after = update(params, state, rest, t)
        rest = after
    return jax.tree.leaves((params, co.eval_params(state, params), rest))


def has_storm(name):
    return "_vr" in name or "storm" in name


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4, use_bias=False)(x))
        return nn.Dense(1)(nn.Dropout(0.25, deterministic=not train)(nn.tanh(x)))


class TrainState(train_state.TrainState):
    batch_stats: dict


def linen_loss(params, statistics, t):
    x = jnp.asarray(INPUTS)[t]
    variables = {"params": params, "batch_stats": statistics}
    outputs, changed = Linen().apply(variables, x, rngs=jax.random.key(t), mutable="batch_stats")
    return error(outputs, x), changed["batch_stats"]


# A stock loop for every method, and the helper too where it makes a difference.
@every_method
def test_train_state(name):
    tx, variables = optimizer(name), Linen().init(jax.random.key(0), INPUTS[0], train=False)
    params, statistics = variables["params"], variables["batch_stats"]

    def gradient(state):
        return lambda p: jax.grad(linen_loss, has_aux=True)(p, state.batch_stats, state.step)

    def stock_step(state):
        grads, statistics = gradient(state)(state.params)
        return state.apply_gradients(grads=grads, batch_stats=statistics)

    def helper_step(state):
        state, statistics = co.train_state_step(state, gradient(state), has_aux=True)
        return state.replace(batch_stats=statistics)

    for shared in {False, has_storm(name)}:
        if name == "normalized_storm" and not shared:
            continue
        step = helper_step if shared else stock_step
        state = TrainState.create(apply_fn=None, params=params, tx=tx, batch_stats=statistics)
        state = jax.lax.fori_loop(0, STEPS, lambda _, state, step=step: step(state), state)
        found = state.params, co.eval_params(state.opt_state, state.params), state.batch_stats
        expected = plain_loop(tx, linen_loss, params, statistics, shared)
        assert_close(jax.tree.leaves(found), expected, TOLERANCE)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.last = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.tanh(self.norm(self.first(x)))))


@every_method
def test_nnx(name):
    tx, counted = optimizer(name), nnx.Any(nnx.BatchStat, nnx.RngCount)
    graph, params, rest, keys = nnx.split(Nnx(), nnx.Param, counted, ...)

    def loss(params, rest, t):
        model, x = nnx.merge(graph, params, rest, keys, copy=True), jnp.asarray(INPUTS)[t]
        return error(model(x), x), nnx.state(model, counted)

    @nnx.jit
    def stock_step(model, wrapper, x):
        wrapper.update(model, nnx.grad(lambda model: error(model(x), x))(model))

    @nnx.jit
    def helper_step(model, wrapper, x):
        co.nnx_step(model, wrapper, lambda model: error(model(x), x))

    for shared in {False, has_storm(name)}:
        if name == "normalized_storm" and not shared:
            continue
        model = Nnx()
        wrapper = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for x in INPUTS:
            (helper_step if shared else stock_step)(model, wrapper, x)
        weights = nnx.state(model, nnx.Param)
        found = weights, co.eval_params(wrapper.opt_state, weights), nnx.state(model, counted)
        assert_close(jax.tree.leaves(found), plain_loop(tx, loss, params, rest, shared), TOLERANCE)
        assert wrapper.step[...] == STEPS
        assert {leaf.shape for leaf in co.diagnostics(wrapper.opt_state).values()} == {()}


def test_refit_statistics_suit_the_answer():
    variables = Linen().init(jax.random.key(0), INPUTS[0], train=False)
    answer = optax.tree.scale(100.0, variables["params"])
    refitted = co.refit_statistics(
        lambda statistics, t: linen_loss(answer, statistics, t)[1],
        variables["batch_stats"],
        range(5),
    )
    hidden = INPUTS[:5] @ np.asarray(answer["Dense_0"]["kernel"])
    expected = {"mean": hidden.mean((0, 1)), "var": hidden.var(1).mean(0)}
    assert_close(refitted["BatchNorm_0"], expected, 1e-3)


def test_refit_statistics_keeps_frozen_ones_and_needs_a_batch():
    assert co.refit_statistics(lambda old, _: old, jnp.float32(7), [0, 1]) == 7
    with pytest.raises(ValueError, match="at least one batch"):
        co.refit_statistics(lambda old, _: old, jnp.float32(7), [])


def test_refit_statistics_in_bfloat16():
    batches = (3 + jax.random.normal(jax.random.key(0), (8, 32, 1))).astype(jnp.bfloat16)
    layer = nn.BatchNorm(False, param_dtype=jnp.bfloat16, force_float32_reductions=False)
    variables = layer.init(jax.random.key(0), batches[0])

    def forward(statistics, x):
        changed = layer.apply(variables | {"batch_stats": statistics}, x, mutable="batch_stats")[1]
        return changed["batch_stats"]

    mean = co.refit_statistics(forward, variables["batch_stats"], batches)["mean"]
    assert mean.dtype == jnp.bfloat16
    assert_close(mean, np.float32(batches).mean((0, 1)), 1e-2)
