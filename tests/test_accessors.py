"""The accessors on Optax's own optimizers, on wrappers in pairs, and on what is no state."""

import itertools

import chex
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import ctagd_optax as co
from tests.driving import assert_close, run

START = {"bias": jnp.ones(2), "kernel": jnp.ones((3, 2))}


def noisy(params, t, _=None):
    return jax.tree.map(lambda x: x + jnp.sin(7.0 * t), params)


def ours():
    return co.centroid_newton(optax.sgd(0.3), 100)


@pytest.mark.parametrize(
    "make", [optax.contrib.schedule_free_adamw, optax.contrib.schedule_free_sgd]
)
def test_schedule_free_answers_with_its_average(make):
    params, state, _ = run(optax.chain(optax.clip(9.0), make(0.3)), noisy, START, 20)
    expected = optax.contrib.schedule_free_eval_params(state[1], params)
    assert_close(co.eval_params(state, params), expected)
    assert abs(expected["bias"] - params["bias"]).min() > 1e-3


def test_lookahead_answers_with_its_slow_weights():
    def gradient(params, t, _):
        return noisy(params.fast, t)

    first = optax.LookaheadParams.init_synced(START)
    params, state, _ = run(optax.lookahead(ours(), 5, 0.5), gradient, first, 13)
    assert_close(co.eval_params(state, params), optax.LookaheadParams(params.slow, params.slow), 0)
    assert (co.curvature(state, params).fast["bias"] > 0).all()


def test_sam_does_not_answer_with_the_adversarys_point():
    tx = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), sync_period=3)
    params, answers = run(tx, noisy, START, 9, lambda s, p: (p, co.eval_params(s, p))).seen
    assert_close(answers["bias"][2:8], params["bias"][2:6:3].repeat(3, axis=0), 1e-6)


def test_flatten():
    flat, plain = (run(tx, noisy, START, 20) for tx in (optax.flatten(ours()), ours()))
    for accessor in (co.eval_params, co.curvature):
        assert_close(accessor(flat.state, flat.params), accessor(plain.state, plain.params))


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


WRAPPERS = {
    "partition": lambda tx: optax.partition({True: tx, False: optax.sgd(0.1)}, by_rank),
    "masked": lambda tx: optax.chain(optax.masked(tx, by_rank), optax.scale(0.5)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
}
PAIRS = {
    f"{outer}({inner})": WRAPPERS[outer](WRAPPERS[inner](ours()))
    for outer, inner in itertools.permutations(WRAPPERS, 2)
} | {"over Muon": co.averaged(optax.contrib.muon(0.1))}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_of_wrappers_agree_under_each_framework(name):
    tx, steps = PAIRS[name], 16 if "MultiSteps" in name else 8
    params, state, _ = run(tx, noisy, START, steps)
    expected = co.eval_params(state, params), co.diagnostics(state)
    assert "masked" in name or not jnp.allclose(expected[0]["kernel"], params["kernel"])

    linen = jax.lax.fori_loop(
        0,
        steps,
        lambda t, linen: co.train_state_step(linen, lambda p: noisy(p, t)),
        TrainState.create(apply_fn=None, params=START, tx=tx),
    )
    found = co.eval_params(linen.opt_state, linen.params), co.diagnostics(linen.opt_state)
    assert_close(found, expected)

    @nnx.jit
    def step(model, wrapper, t):
        def loss(model):
            return sum(jnp.sum(x**2) / 2 for x in noisy([model.kernel[...], model.bias[...]], t))

        co.nnx_step(model, wrapper, loss)

    ones = nnx.initializers.ones
    model = nnx.Linear(3, 2, kernel_init=ones, bias_init=ones, rngs=nnx.Rngs(0))
    wrapper = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for t in range(steps):
        step(model, wrapper, t)
    answer = co.eval_params(wrapper.opt_state, nnx.state(model, nnx.Param))
    assert_close((nnx.to_pure_dict(answer), co.diagnostics(wrapper.opt_state)), expected)


def test_an_fp8_train_state():
    net, x = nn.Dense(2, dot_general_cls=nn.Fp8DotGeneralOp), jnp.ones((4, 3))
    grad_fn = jax.grad(lambda variables: jnp.sum(net.apply(variables, x) ** 2))
    first = TrainState.create(apply_fn=None, params=net.init(jax.random.key(0), x), tx=ours())
    stock, helped = (
        jax.lax.fori_loop(0, 4, step, first)
        for step in (
            lambda _, state: state.apply_gradients(grads=grad_fn(state.params)),
            lambda _, state: co.train_state_step(state, grad_fn),
        )
    )
    assert_close(helped.params, stock.params)
    expected = stock.params | {"params": co.eval_params(stock.opt_state, stock.params["params"])}
    assert_close(co.eval_params(stock.opt_state, stock.params), expected, 0)


@pytest.mark.parametrize("tx", [ours(), co.anytime_vr(0), optax.contrib.schedule_free_sgd(0.1)])
def test_what_is_no_state_is_refused(tx):
    state = tx.init(START)
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    for arguments, cause in [
        ((raw, START), "without a target"),
        ((tx, START), "what `tx.init`"),
        ((None, START), "what `tx.init`"),
        ((START, state), "the order is"),
    ]:
        with pytest.raises(ValueError, match=cause):
            co.eval_params(*arguments)


def test_what_the_accessors_return_outlives_a_donated_state():
    tx = optax.chain(co.anytime_vr(0), co.reservoir(0))
    params, state, _ = run(tx, noisy, START, 3)
    kept = co.eval_params(state, params), co.diagnostics(state), co.sample_index(state)
    jax.tree.map(lambda leaf: leaf.delete(), state)
    chex.assert_tree_all_finite(kept)
