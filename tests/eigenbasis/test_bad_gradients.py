import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctagd_optax as co
from tests.driving import assert_close, run

SHAPE, STEPS = (80, 10), 200  # One partial basis and one whole.
NOISE = np.random.default_rng(0).normal(size=(STEPS, *SHAPE)).astype(np.float32)
TX = co.eigentune(optax.linear_schedule(0.01, 0.005, STEPS), weight_decay=0.1, eps=0.0)


@jax.jit
def trained(factors, samples=jnp.arange(STEPS)):  # noqa: B008
    def gradient(w, t, _):
        return factors[t] * (w - 3 + jnp.asarray(NOISE)[samples[t]])

    return run(TX, gradient, jnp.zeros(SHAPE), STEPS)


def losses(factors):
    return np.mean((trained(np.float32(factors)).seen - 3) ** 2, (1, 2))


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e12, 1e36])
def test_with_no_eps_the_scale_of_the_loss_does_not_matter(scale):
    assert_close(losses(np.full(STEPS, scale)), losses(np.ones(STEPS)), 1e-2)


@pytest.mark.parametrize("at", [0, 1, 5, 50, 100])
def test_one_huge_gradient_costs_a_few_updates(at):
    spoiled = losses(np.where(np.arange(STEPS) == at, 1e12, 1))
    assert spoiled[-1] < losses(np.ones(STEPS))[-13]


def test_a_huge_gradient_is_counted():
    state = trained(np.float32(np.where(np.isin(np.arange(STEPS), (50, 150)), 1e12, 1))).state
    assert co.diagnostics(state)["clipped"] == 2


@pytest.mark.parametrize("at", [0, 9, 49])
def test_a_non_finite_gradient_changes_nothing(at):
    t = np.arange(STEPS)
    spoiled = trained(np.float32(np.where(t == at, np.nan, 1)), t - (t > at))
    clean = trained(np.ones(STEPS, np.float32), t)
    chex.assert_trees_all_equal(np.delete(spoiled.seen, at, axis=0), clean.seen[:-1])
    assert co.diagnostics(spoiled.state)["dropped"] == 1


@jax.jit
def directions_and_bases(stream):
    tx = co.scale_by_eigentune()

    def step(carry, gradient):
        params, state = carry
        direction, state = tx.update(gradient, state, params)
        (factors,) = state.factors.values()
        bases = factors.rows.basis[0], factors.columns.basis[0]
        errors = [abs(q.T @ q - jnp.eye(q.shape[1])).max() for q in bases]
        return (params - 0.01 * direction, state), (jnp.mean(direction**2), jnp.stack(errors))

    return jax.lax.scan(step, (jnp.zeros(SHAPE), tx.init(jnp.zeros(SHAPE))), stream)[1]


def stretch(kind, rng):
    noise = rng.normal(size=(40, *SHAPE))
    return {
        "zero": 0 * noise,
        "constant": noise[:1].repeat(40, 0),
        "rank one": rng.normal(size=(40, 1, 1)) * np.outer(noise[0, :, 0], noise[1, 0]),
        "one row": noise * np.eye(SHAPE[0])[rng.integers(SHAPE[0], size=40), :, None],
        "one entry": (noise == noise.max((1, 2), keepdims=True)) * 1.0,
        "heavy tails": noise / rng.normal(size=noise.shape) ** 3,
    }[kind]


KINDS = st.sampled_from(["zero", "constant", "rank one", "one row", "one entry", "heavy tails"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(KINDS, st.integers(-20, 15)), min_size=4, max_size=4), st.integers(0, 99))
def test_no_stream_gives_a_long_step_or_a_skewed_basis(stretches, seed):
    rng = np.random.default_rng(seed)
    stream = np.concatenate([10.0**power * stretch(kind, rng) for kind, power in stretches])
    mean_squares, errors = directions_and_bases(np.float32(stream.clip(-1e38, 1e38)))
    assert mean_squares.max() <= 1 + 1e-5
    assert errors.max() < 1e-5


def test_rows_that_never_have_a_gradient_stay_put():
    used = np.arange(SHAPE[0])[:, None] % 2
    signs = np.random.default_rng(1).choice(np.float32([-1, 1]), SHAPE)

    def gradient(w, t, _):
        return used * (w - 3 * signs + jnp.asarray(NOISE)[t])

    params = run(co.eigentune(0.01, weight_decay=0.0), gradient, jnp.zeros(SHAPE), 60).params
    assert not params[::2].any()
    assert (signs * params)[1::2].mean() > 0.3
