import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import ctagd_optax as co
from ctagd_optax.variance_reduction.candidates import _log_exponential
from tests.driving import assert_close, run
from tests.reference.variance_reduction import normalize

RNG = np.random.default_rng(2)
START, NOISE = RNG.normal(size=4), RNG.normal(size=(30, 4))


def gradient(x, sample):
    return x * (1 + 0.3 * jnp.asarray(NOISE)[sample]) + 0.1 * jnp.asarray(NOISE)[sample]


def rate(t):
    return 0.5 / (t + 1.0)


def beta(t):
    return 1 / (t + 2.0)


def test_normalized_momentum():
    x, v, path = START, gradient(START, 0), []
    for t in range(12):
        v = (1 - beta(t)) * v + beta(t) * gradient(x, t)
        path.append(x := x - rate(t) * normalize(v))
    tx = co.normalized_momentum(rate, beta)
    assert_close(
        run(tx, lambda x, t, _: gradient(x, t), jnp.asarray(START), 12).seen, np.array(path)
    )


def test_normalized_storm():
    x, v, path = START, gradient(START, 0), []
    for t in range(1, 10):
        previous, x = x, x - rate(t - 1) * normalize(v)
        v = gradient(x, t) + (1 - beta(t)) * (v - gradient(previous, t))
        path.append(x)
    seen = run(
        co.normalized_storm(rate, beta),
        lambda x, _, state: gradient(x, co.sample_index(state)),
        jnp.asarray(START),
        19,
        extra=lambda _: {"same_sample": True},
    ).seen
    assert_close(seen[1:], np.repeat(path, 2, axis=0))


def test_adagrad_norm():
    x, squares, path = START, 1.0, []
    for t in range(12):
        squares += np.sum(gradient(x, t) ** 2)
        path.append(x := x - rate(t) * gradient(x, t) / np.sqrt(squares))
    seen = run(co.adagrad_norm(rate), lambda x, t, _: gradient(x, t), jnp.asarray(START), 12).seen
    assert_close(seen, np.array(path))


def test_adagrad_norm_keeps_growing_in_a_long_run():
    tx, params = co.adagrad_norm(1.0), jnp.zeros(1)
    state = tx.init(params)
    state = state._replace(scale=state.scale._replace(value=jnp.float32(1e4)))  # 10⁸ gradients.
    state = run(tx, lambda *_: jnp.ones(1), params, 100_000, state=state).state
    assert state.scale.value == pytest.approx(np.sqrt(1e8 + 1e5), rel=1e-6)


@pytest.mark.parametrize("size", [1e-36, 1e-25, 1e25, 3e38])
def test_steps_are_right_near_the_float32_limits(size):
    grads, params = (
        {"a": jnp.full(3, size), "b": jnp.full(1, -size)},
        {"a": jnp.ones(3), "b": jnp.ones(1)},
    )
    unit = {"a": np.full(3, -0.5), "b": np.full(1, 0.5)}
    tx = co.normalized_momentum(1.0, 0.5)
    assert_close(tx.update(grads, tx.init(params), params)[0], unit)
    if size > 1:
        tx = co.adagrad_norm(1.0)
        assert_close(tx.update(grads, tx.init(params), params)[0], unit)


@pytest.mark.parametrize("weight", [None, lambda t: (t % 4) * 1e-3])
def test_reservoir_passes_updates_through_and_draws_by_weight(weight):
    def kept(key):
        tx = optax.chain(optax.sgd(1.0), co.reservoir(key, weight=weight))
        params, state, _ = run(tx, lambda *_: -jnp.ones(()), jnp.zeros(()), 12)
        return params, co.eval_params(state, params)

    last, draws = jax.vmap(kept)(jax.random.split(jax.random.key(0), 5000))
    law = np.ones(12) if weight is None else weight(np.arange(12))
    counts = np.bincount(np.int32(draws), minlength=12)
    assert (last == 12).all()
    assert not counts[law == 0].any()
    assert stats.chisquare(counts[law > 0], 5000 * law[law > 0] / law.sum()).pvalue > 1e-3


def test_reservoir_resolves_tiny_chances(monkeypatch):
    monkeypatch.setattr(jax.random, "bits", lambda *_: jnp.array([2, 2**31], jnp.uint32))
    assert np.exp(_log_exponential(None)) == pytest.approx(2.5 / 2**32, rel=1e-5, abs=0)


def test_every_kind_of_key_gives_the_same_stream():
    keys = [7, np.int64(7), jax.random.key(7), jax.random.PRNGKey(7), 8]
    states = [co.anytime_vr(key).init(jnp.ones(1)) for key in keys]
    draws = [float(jax.random.uniform(co.sample_key(state))) for state in states]
    assert len(set(draws[:4])) == 1
    assert draws[4] != draws[0]
