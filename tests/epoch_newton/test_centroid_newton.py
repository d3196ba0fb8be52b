import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run
from tests.reference.centroid_newton import move

RNG = np.random.default_rng(3)
HESSIAN, START, NOISE = RNG.uniform(0.05, 4, 9), RNG.normal(size=9), RNG.normal(size=(30, 9))


def gradient(x, t, _=None):
    return HESSIAN * x + 0.3 * jnp.sin(x) + 0.2 * jnp.asarray(NOISE)[t]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("lengths", [[8, 8, 8], [5, 8, 2, 6]])
def test_follows_a_least_squares_fit_of_the_epoch(lengths):
    ends = np.cumsum(lengths) - 1
    tx = co.centroid_newton(optax.sgd(0.05, 0.5), 8, newton_rate=0.7, trust_radius=2.5)
    seen = run(
        tx,
        gradient,
        jnp.asarray(START),
        sum(lengths),
        lambda s, p: (p, co.eval_params(s, p), co.curvature(s, p)),
        extra=lambda t: {"end_of_epoch": jnp.isin(t, ends)},
    ).seen

    theta, velocity, thetas, grads = START, 0.0, [], []
    for t, (params, answer, curvature) in enumerate(zip(*jax.device_get(seen), strict=True)):
        thetas.append(theta)
        grads.append(np.asarray(gradient(theta, t)))
        velocity = 0.5 * velocity + grads[-1]
        theta = theta - 0.05 * velocity
        if len(thetas) > 1:
            target, expected = move(np.array(thetas), np.array(grads), 0.7, 2.5)
            assert_close((answer, curvature), (target, expected), 1e-9)
        if t in ends:
            theta, thetas, grads = target, [], []
        assert_close(params, theta, 1e-9)


def test_measures_curvature_where_the_secants_measure_noise():
    hessian = jnp.geomspace(1, 10, 200)

    def share_within_a_factor_of_2(tx):
        def noisy(x, t, _):
            return hessian * x + jax.random.normal(jax.random.key(t), x.shape)

        params, state, _ = run(tx, noisy, jnp.ones(200), 400)
        return np.mean(abs(np.log2(co.curvature(state, params) / hessian)) < 1)

    assert share_within_a_factor_of_2(co.centroid_newton(optax.sgd(0.05), 400)) > 0.95
    assert share_within_a_factor_of_2(co.ctagd(0.05, 400, variant="paper")) < 0.2
