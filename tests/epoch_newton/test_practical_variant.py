import jax.numpy as jnp
import numpy as np
import pytest

import ctagd_optax as co
from tests import everyday_uses
from tests.driving import assert_close, run
from tests.everyday_uses import losses


def test_speeds_up_a_base_whose_rate_is_too_low():
    use = everyday_uses.quadratic(0.05, noise=0.0)
    tuned = co.curvature_tuned(use.base, use.steps_per_epoch)
    assert losses(use, tuned).mean() < 0.7 * losses(use, use.base).mean()


def test_weights_stop_when_the_schedule_does():
    tx = co.ctagd(lambda t: 0.01 * (t < 25), 20)
    path = run(tx, lambda x, *_: x, jnp.ones(3), 60).seen
    assert_close(path[-1], path[24], 0)


def test_only_weights_that_moved_vote_and_gamma_is_at_most_one():
    def gamma(hessian):
        state = run(
            co.ctagd(0.01, 10), lambda x, *_: np.float32(hessian) * x, jnp.ones(4), 10
        ).state
        return co.diagnostics(state)["gamma"]

    assert gamma([0, 0, 0, 0.6]) == pytest.approx(0.6, rel=1e-3)
    assert gamma([0, 0, 0, 0]) == 1
    assert gamma([5, 5, 5, 5]) == 1


def test_the_newton_step_stays_near_the_epochs_path():
    """On a straight line, it ends 3 standard deviations from the mean."""
    state = run(co.ctagd(1e-3, 16), lambda x, *_: jnp.ones(1), jnp.zeros(1), 16).state
    t = np.arange(1, 16)
    mean = np.average(t, weights=(t + 1) ** 2)
    beyond = mean + 3 * np.average((t - mean) ** 2, weights=(t + 1) ** 2) ** 0.5 - t[-1]
    assert co.diagnostics(state)["newton_norm"] == pytest.approx(1e-3 * beyond, rel=1e-2)


def test_recovers_a_diagonal_hessian():
    hessian = jnp.array([0.5, 2.0, 9.0])
    params, state, _ = run(
        co.ctagd(0.02, 9, momentum=0.5), lambda x, *_: hessian * x, jnp.ones(3), 9
    )
    assert_close(co.curvature(state, params), hessian, 1e-4)


def test_a_dropped_gradient_moves_neither_the_weights_nor_the_momentum():
    def gradient(x, t, _):
        return jnp.where(t == 3, jnp.nan, x)

    tx = co.ctagd(0.1, 50, momentum=0.9, nesterov=True)
    skipped, clean = (run(tx, g, jnp.ones(2), 8).seen for g in (gradient, lambda x, *_: x))
    assert_close(np.delete(skipped, 3, axis=0), clean[:-1], 1e-6)
    assert_close(skipped[3], skipped[2], 0)
