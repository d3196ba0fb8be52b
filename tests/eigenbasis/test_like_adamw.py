"""Gradients that are rare, skewed, vanishing or idle, each with AdamW as the control."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import ctagd_optax as co
from benchmarks.models import MLP
from tests.driving import assert_close, rounded_products, run

pytestmark = [pytest.mark.long_run]
NOISE = jnp.float32(np.random.default_rng(0).normal(size=(601, 64, 16)))


def both(measure):
    """For eigentune, and for AdamW."""
    return [
        np.asarray(jax.jit(lambda m=make: measure(m))()) for make in (co.eigentune, optax.adamw)
    ]


def rare_labels(key, mean):
    return 1.0 * random.bernoulli(key, mean / (1 + mean))


def heavy_tailed(key, mean):
    first, second = random.split(key)
    claims = jnp.exp(1.4 * random.normal(second, mean.shape) - 0.98)
    return mean * claims * random.bernoulli(first, 1 / 16, mean.shape) * 16


@pytest.mark.parametrize(("labels", "offset"), [(rare_labels, -6.2), (heavy_tailed, 0)])
def test_a_model_predicts_the_total_that_adamws_does(labels, offset):
    model, steps = MLP((24,), 1), 3000
    truth = 0.15 * random.normal(random.key(9), (16,))

    def loss(params, key):
        first, second = random.split(key)
        x = random.normal(first, (96, 16))
        output, y = model.apply(params, x)[:, 0], labels(second, jnp.exp(x @ truth + offset))
        return jnp.mean((nn.softplus(output) if offset else jnp.exp(output)) - y * output)

    def total(make, key):
        def gradient(params, t, _):
            return jax.grad(loss)(params, random.fold_in(key, t))

        x, tx = (
            random.normal(random.key(8), (20_000, 16)),
            make(optax.linear_schedule(1e-3, 0, steps)),
        )
        params = run(tx, gradient, model.init(key, x[:1]), steps).params
        return jnp.exp(model.apply(params, x)).mean() / jnp.exp(x @ truth + offset).mean()

    keys = random.split(random.key(0), 4)
    ours, adamw = both(lambda make: jax.lax.map(lambda key: total(make, key), keys).mean())
    assert 0.85 < adamw < 1.5
    assert ours == pytest.approx(adamw, rel=0.05) or abs(ours - 1) < abs(adamw - 1)


def test_weights_stop_growing_once_the_data_is_fitted():
    x, model = random.normal(random.key(1), (600, 12)), MLP((24,), 4)
    y = (x[:, :4] * x[:, 4:8]).argmax(1)

    def loss(params, rows):
        logits = model.apply(params, x[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def losses(make):
        def gradient(params, t, _):
            return jax.grad(loss)(params, random.randint(random.key(t), (16,), 0, 100))

        def from_seed(seed):
            params = run(make(5e-3), gradient, model.init(random.key(seed), x), 15_000).params
            return jnp.stack([loss(params, jnp.arange(100)), loss(params, jnp.arange(100, 600))])

        # One run is chaotic, and ends elsewhere on another processor.
        return jnp.median(jax.lax.map(from_seed, jnp.arange(3)), axis=0)

    (fitted, ours), (_, adamw) = both(losses)
    assert fitted < 1e-4
    assert ours < 3 * adamw


@pytest.mark.parametrize("shape", [(64, 16), (1024,)])
def test_a_gradient_that_is_only_rounding_noise_moves_little(shape):
    def wandered(make):
        tx, start = make(1.0, weight_decay=0.0), jnp.zeros(shape)
        params = run(tx, lambda _, t, __: 1e-10 * NOISE[t].reshape(shape), start, 600).params
        return jnp.sqrt(jnp.mean(params**2))

    ours, adamw = both(wandered)
    assert ours < 3 * adamw < 1


@pytest.mark.parametrize(("rows", "busy"), [(8192, 64), (512, 8)])
def test_idle_rows_do_not_lengthen_the_steps_of_busy_ones(rows, busy):
    def gradient(table, t, _):
        return jnp.zeros_like(table).at[:busy].set(NOISE[t, :busy])

    tx = co.eigentune(1.0, weight_decay=0.0)
    path = run(tx, gradient, jnp.zeros((rows, 16)), 100, lambda _, table: table[: busy + 1]).seen
    assert np.sqrt(np.mean(np.diff(path, axis=0) ** 2, 2)).max() < 1.02
    assert not path[:, busy].any()


@pytest.mark.parametrize("b3", [0.96, 0.99])
def test_what_loses_its_gradient_comes_to_rest(b3):
    """A whole layer, half of the entries of one, and a row of a table that has one gradient."""
    half = NOISE[0] > 0

    def gradient(params, t, _):
        table = jnp.tile(NOISE[t], (32, 1)).at[0].multiply(t == 199)
        steady = NOISE[t] + NOISE[-1]
        return steady * (t < 200), steady * ((t < 200) | half), table

    def coasting(make):
        decay = {"b3": b3} if make is co.eigentune else {"b1": 1 - 2.5 * (1 - b3)}
        start = jnp.zeros((64, 16)), jnp.zeros((64, 16)), jnp.zeros((2048, 16))
        tx = make(1.0, weight_decay=0.0, **decay)
        paths = run(tx, gradient, start, 600, lambda _, p: (p[0], p[1] * ~half, p[2][0])).seen
        return [jnp.sqrt(jnp.mean((path[-1] - path[198]) ** 2)) for path in paths]

    ours, adamw = both(coasting)
    assert (ours < 3 * adamw).all()


def test_outputs_whose_gradients_differ_a_millionfold_all_learn():
    weights, target = jnp.logspace(2, -4, 16), NOISE[0] / 8

    def errors(make):
        def gradient(w, t, _):
            x = random.normal(random.key(t), (32, 64))
            return x.T @ (x @ (w - target)) / 32 * weights

        params = run(make(optax.linear_schedule(0.01, 0, 400)), gradient, 0 * target, 400).params
        return jnp.mean((params - target) ** 2, 0).max() / jnp.mean(target**2)

    ours, adamw = both(errors)
    assert ours < max(adamw, 1e-4)


@pytest.mark.parametrize("shape", [(256, 32), (24, 200)])
@pytest.mark.parametrize("bits", [7, 10], ids=["bfloat16", "TF32"])
def test_a_few_large_inputs_do_no_harm_at_any_rounding(shape, bits):
    sizes = jnp.where(jnp.arange(shape[0]) < 3, 200.0, 1.0)
    target = random.normal(random.key(1), shape) / 16

    def loss(make):
        def gradient(w, t, _):
            x = sizes * random.normal(random.key(t), (64, shape[0]))
            with jax.default_matmul_precision("highest"):
                return x.T @ (x @ (w - target)) / 64

        params = run(make(optax.linear_schedule(0.01, 0, 400)), gradient, 0 * target, 400).params
        return jnp.sum((sizes[:, None] * (params - target)) ** 2) / shape[1]

    with rounded_products(bits):
        ours, adamw = both(loss)
    assert ours < max(adamw, 1e-2)


def test_a_momentum_in_bfloat16_saves_memory_and_trains_alike():
    def trained(mu_dtype):
        tx = co.eigentune(optax.linear_schedule(0.03, 0, 300), mu_dtype=mu_dtype)
        params, state, _ = run(tx, lambda w, t, _: w - NOISE[-1] / 2 + NOISE[t], 0 * NOISE[0], 300)
        return jnp.mean((params - NOISE[-1] / 2) ** 2), state[0].means["float32_R64_C16"].slow.dtype

    (wide, _), (narrow, dtype) = trained(None), trained(jnp.bfloat16)
    assert dtype == jnp.bfloat16
    assert wide < 0.02
    assert_close(narrow / wide, 1.0, 0.03)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"b1": 0.999}, "`b1` must be at most 0.99"),
        ({"b3": 0.999, "mu_dtype": jnp.bfloat16}, "`b3` must be at most 0.99"),
        ({"mu_dtype": jnp.int8}, "floating-point"),
    ],
)
def test_settings_that_would_round_a_mean_away_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        co.eigentune(0.1, **settings)


@pytest.mark.parametrize("ours", [co.eigentune(0.1), co.scale_by_eigentune()])
@pytest.mark.parametrize("other", [optax.adamw(0.1), optax.scale_by_adam(), co.ctagd(0.1, 5)])
def test_another_optimizers_state_is_named(ours, other):
    with pytest.raises(ValueError, match="another optimizer's state"):
        ours.update(NOISE[0], other.init(NOISE[0]), NOISE[0])
