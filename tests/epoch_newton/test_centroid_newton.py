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


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("has_factor", [False, True])
@pytest.mark.parametrize(
    ("noise", "coupling", "rate", "shares"),
    [(1.5, 1.0, 0.05, (1e-3, 0.8)), (0.0, 0.0, 0.005, (1, 1)), (0.0, 25.0, 0.001, (0, 0))],
    ids=["noisy", "exact", "neither"],
)
def test_the_whole_path_follows_a_least_squares_fit_of_each_epoch(
    noise, coupling, rate, shares, has_factor
):
    def gradient(x, t, _=None):
        wobble = coupling * jnp.sin(9 * jnp.roll(x, 1)) / 5 + noise * jnp.asarray(NOISE)[t]
        return HESSIAN * x + wobble

    ends, base, trace = [14, 47, 80, 89], optax.sgd(rate, 0.5), np.zeros(9)
    if has_factor:
        tx = co.curvature_tuned(base, 33, newton_rate=0.7, quantile=0.2, min_curvature=0.25)
        settings = {"bounds": (0.2, 0.25, 1e3)}
    else:
        tx = co.centroid_newton(base, 33, newton_rate=0.7, trust_radius=2.5, weight_power=1.5)
        settings = {"radius": 2.5, "power": 1.5}

    def sgd(g):
        trace[:] = 0.5 * trace + g
        return -rate * trace

    *found, multipliers = run(
        tx,
        gradient,
        jnp.asarray(START),
        90,
        lambda s, p: (p, co.eval_params(s, p), co.diagnostics(s)["rate_multiplier"]),
        extra=lambda t: {"end_of_epoch": jnp.isin(t, jnp.array(ends))},
    ).seen
    path = reference.path(gradient, START, sgd, 33, ends, 0.7, **settings)
    *expected, taken = map(np.array, zip(*path, strict=True))
    assert_close(found, expected, 1e-8)
    assert shares[0] <= taken.max() <= shares[1]
    assert noise or (multipliers.max() > 1.1) == has_factor


def test_with_no_newton_rate_it_is_averaged():
    def gradient(x, t, _):
        return x + jnp.float32(NOISE)[t]

    base, watch = optax.sgd(0.3), lambda state, params: (params, co.eval_params(state, params))
    pair = co.centroid_newton(base, 10, newton_rate=0.0), co.averaged(base)
    assert_close(*(run(tx, gradient, jnp.zeros(9), 90, watch).seen for tx in pair))


def test_solves_a_diagonal_quadratic_in_one_epoch():
    tx = co.centroid_newton(optax.sgd(0.05), 20, trust_radius=1e3)
    params, _, _ = run(tx, lambda x, *_: jnp.float32(HESSIAN) * (x - 1), jnp.zeros(9), 20)
    assert_close(params, np.ones(9), 1e-3)


def test_weights_stay_once_their_rate_is_zero():
    base = optax.sgd(optax.piecewise_constant_schedule(0.2, {60: 0.0}))

    def gradient(x, t, _):
        return x + jnp.float32(NOISE)[t]

    path = run(co.centroid_newton(base, 20), gradient, jnp.zeros(9), 90).seen
    assert_close(path[-1], path[59], 0)


def test_measures_curvature_where_the_secants_measure_noise():
    hessian = jnp.geomspace(1, 10, 200)

    def share_within_a_factor_of_2(tx):
        def noisy(x, t, _):
            return hessian * x + jax.random.normal(jax.random.key(t), x.shape)

        params, state, _ = run(tx, noisy, jnp.ones(200), 400)
        return np.mean(abs(np.log2(co.curvature(state, params) / hessian)) < 1)

    assert share_within_a_factor_of_2(co.centroid_newton(optax.sgd(0.05), 400)) > 0.95
    assert share_within_a_factor_of_2(co.ctagd(0.05, 400)) > 0.95
    assert share_within_a_factor_of_2(co.ctagd(0.05, 400, variant="paper")) < 0.2
