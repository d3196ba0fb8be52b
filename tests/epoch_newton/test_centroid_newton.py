import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run
from tests.reference import centroid_newton as reference

RNG = np.random.default_rng(3)
HESSIAN, START, NOISE = RNG.uniform(0.05, 4, 9), RNG.normal(size=9), RNG.normal(size=(90, 9))
COUPLING = np.ones((9, 9)) / 9


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("lengths", "noise", "coupling", "verdict"),
    [
        ([18] * 5, 1.5, 1.0, "noisy"),
        ([15, 18, 2, 1, 16, 18, 9], 1.5, 1.0, "noisy"),
        ([6, 6], 0.0, 0.0, "exact"),
        ([18] * 2, 0.0, 5.0, None),
    ],
)
def test_follows_a_least_squares_fit_of_the_epoch(lengths, noise, coupling, verdict):
    def gradient(x, t, _=None):
        return HESSIAN * x + coupling * COUPLING @ jnp.sin(x) + noise * jnp.asarray(NOISE)[t]

    ends = np.cumsum(lengths) - 1
    settings = {"newton_rate": 0.7, "trust_radius": 2.5, "weight_power": 1.5}
    settings |= {"momentum": 0.6, "momentum_half_life": 3.0}
    seen = run(
        co.centroid_newton(optax.sgd(0.05, 0.5), max(lengths), **settings),
        gradient,
        jnp.asarray(START),
        sum(lengths),
        lambda s, p: (p, co.eval_params(s, p), co.curvature(s, p)),
        extra=lambda t: {"end_of_epoch": jnp.isin(t, ends)},
    ).seen

    velocity = np.zeros(9)

    def base(grad):
        velocity[:] = 0.5 * velocity + grad
        return -0.05 * velocity

    expected = list(reference.train(gradient, START, base, lengths, *settings.values()))
    for t, (params, answer, curvature) in enumerate(zip(*jax.device_get(seen), strict=True)):
        assert_close((params, answer), expected[t][:2], 1e-9)
        if expected[t][2] is not None:
            assert_close(curvature, expected[t][2], 1e-9)
    assert expected[ends[0]][3] == verdict


def test_solves_a_diagonal_quadratic_in_one_epoch():
    tx = co.centroid_newton(optax.sgd(0.05), 20, trust_radius=1e3)
    params, _, _ = run(tx, lambda x, *_: jnp.float32(HESSIAN) * (x - 1), jnp.zeros(9), 20)
    assert_close(params, np.ones(9), 1e-3)


def test_weights_stay_at_the_answer_once_their_rate_is_zero():
    base = optax.sgd(optax.piecewise_constant_schedule(0.2, {60: 0.0}))

    def gradient(x, t, _):
        return x + jnp.float32(NOISE)[t]

    path = run(co.centroid_newton(base, 20), gradient, jnp.zeros(9), 90).seen
    assert_close(path[-1], path[59], 1e-6)  # The leap reaches 20 times the rounding of the move.


def test_measures_curvature_where_the_secants_measure_noise():
    hessian = jnp.geomspace(1, 10, 200)

    def share_within_a_factor_of_2(tx):
        def noisy(x, t, _):
            return hessian * x + jax.random.normal(jax.random.key(t), x.shape)

        params, state, _ = run(tx, noisy, jnp.ones(200), 400)
        return np.mean(abs(np.log2(co.curvature(state, params) / hessian)) < 1)

    assert share_within_a_factor_of_2(co.centroid_newton(optax.sgd(0.05), 400)) > 0.95
    assert share_within_a_factor_of_2(co.ctagd(0.05, 400, variant="paper")) < 0.2
