import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from ctagd_optax.loops import progress
from tests.driving import assert_close, run

START = jnp.array([3.0, -2.0, 1.0])
STORM = co.normalized_storm(0.1, 0.1)


def noisy(x, key):
    return x + jax.random.normal(key, x.shape)


def over_batches(tx, grad_fn, batches):
    def step(carry, t):
        return co.batch_step(tx, lambda p: grad_fn(p, jax.random.key(t)), *carry), None

    return jax.lax.scan(step, (START, tx.init(START)), jnp.arange(batches))[0]


def test_additive_noise_cancels_in_storms_difference_behind_weight_decay():
    """With β = 0, v stays the true gradient plus the first sample's noise."""
    tx = optax.chain(optax.add_decayed_weights(0.5), co.normalized_storm(0.1, beta=0.0))
    params, state = over_batches(tx, noisy, 20)
    first_noise = jax.random.normal(jax.random.key(0), START.shape)
    assert_close(state[1].estimator.value, 1.5 * params + first_noise)
    assert co.diagnostics(state)["gradients"] == 39


def test_both_gradients_see_one_dropout_mask():
    def dropped_out(x, key):
        return jax.random.bernoulli(key, 0.5, x.shape) * 1.0

    _, state = over_batches(co.normalized_storm(0.1, beta=0.0), dropped_out, 20)
    assert_close(state.estimator.value, dropped_out(START, jax.random.key(0)))


@pytest.mark.parametrize("tx", [optax.adam(0.1), co.anytime_vr(0), co.adaptive_vr(20, 0)])
def test_batch_step_traces_grad_fn_once_and_returns_the_last_aux(tx):
    traces = []

    def grad_fn(params):
        traces.append(1)
        return params, {"at": params}

    step = jax.jit(lambda *args: co.batch_step(tx, grad_fn, *args, has_aux=True))
    params, state, seen = START, tx.init(START), []
    for _ in range(16):
        params, state, aux = step(params, state)
        seen.append((co.diagnostics(state).get("gradients", len(seen) + 1), aux["at"]))
    assert len(traces) == 1
    path = np.vstack([START, run(tx, lambda p, *_: p, START, 32).seen])
    for gradients, at in seen:
        assert_close(at, path[gradients - 1], 1e-4)


@pytest.mark.parametrize("tx", [co.anytime_vr(0), co.adaptive_vr(20, 0), STORM])
def test_batch_step_updates_the_state_in_place(tx):
    params = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 4
    step = jax.jit(lambda *args: co.batch_step(tx, lambda p: p, *args), donate_argnums=(0, 1))
    memory = step.lower(params, jax.eval_shape(tx.init, params)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.01 * sum(4 * leaf.size for leaf in params)


def test_batch_step_without_jit_matches_and_compiles_nothing_new(caplog):
    params, state = START, STORM.init(START)
    for t in range(6):
        with jax.log_compiles(t > 2):
            grad_fn = lambda p, t=t: noisy(p, jax.random.key(t))  # noqa: E731
            params, state = co.batch_step(STORM, grad_fn, params, state)
    assert not caplog.records
    assert_close(params, over_batches(STORM, noisy, 6)[0])


@pytest.mark.parametrize("which", [0, 1])
def test_a_pair_with_one_bad_gradient_is_dropped_whole(which):
    def gradient(x, t, _):
        return jnp.where(t == 3 + which, jnp.nan, x + t)

    watch = lambda state, _: state.estimator.value  # noqa: E731
    seen = run(STORM, gradient, START, 7, watch, extra=lambda _: {"same_sample": True}).seen
    assert_close(seen[4], seen[2], 0)
    assert (seen[6] != seen[2]).all()


def test_a_pair_split_over_two_batches_is_dropped():
    """`apply_if_finite` rejects the second gradient, so the next batch finds the pair open."""
    tx = optax.apply_if_finite(STORM, 5)
    params, state = co.batch_step(tx, lambda p: p, START, tx.init(START))
    params, state = co.batch_step(tx, lambda p: p / (p == START).all(), params, state)
    params, state = co.batch_step(tx, lambda p: p + 100, params, state)
    assert_close(state.inner_state.estimator.value, START, 0)


def test_multi_steps_around_storm_is_refused():
    tx = optax.MultiSteps(co.anytime_vr(0), 2)
    with pytest.raises(ValueError, match="inside `grad_fn`"):
        co.batch_step(tx, lambda p: p, START, tx.init(START))
    with pytest.raises(ValueError, match="inside `grad_fn`"):
        co.minimize(noisy, START, tx, 10)


def test_minimize_follows_sample_key_and_stops_when_done():
    calls = []

    def counted(x, key):
        jax.debug.callback(lambda: calls.append(1))
        return noisy(x, key)

    tx = co.adaptive_vr(100, 4, variant="paper")
    result = co.minimize(counted, START, tx, 1000, monitor=jnp.linalg.norm)
    by_hand = run(tx, lambda x, _, state: noisy(x, co.sample_key(state)), START, 100)
    jax.effects_barrier()
    assert_close(result.params, by_hand.params, 1e-4)
    assert len(calls) == result.history["steps"][-1] == 3 * 21 + 1 + 2 * 8
    assert_close(result.history["monitor"][-1], jnp.linalg.norm(result.params))


def test_minimize_goes_on_while_another_group_trains():
    tx = optax.partition({"a": co.adaptive_vr(10, 0), "b": optax.sgd(0.5)}, {"a": "a", "b": "b"})
    result = co.minimize(lambda p, _: p, {"a": 1.0, "b": 1.0}, tx, 20)
    assert result.params["b"] == 0.5**20


@pytest.mark.parametrize("make", [lambda key: co.adaptive_vr(60, key), co.anytime_vr])
def test_minimize_under_vmap_over_keys(make):
    answers = jax.vmap(lambda key: co.minimize(noisy, START, make(key), 60).params)(jnp.arange(3))
    assert_close(answers[2], co.minimize(noisy, START, make(2), 60).params, 1e-4)
    assert not np.allclose(answers[0], answers[1])


def test_minimize_shows_progress_on_long_runs_only(capsys, monkeypatch):
    def errors():
        jax.block_until_ready(co.minimize(noisy, START, optax.sgd(0.1), 50))
        jax.effects_barrier()
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "QUIET_SECONDS", np.inf)
    assert errors() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert re.findall(r"(\d+)/50 steps", errors()) == [str(n) for n in range(2, 51, 3)]
