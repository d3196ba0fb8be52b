import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, assert_finite, run

START = jnp.array([3.0, -2.0])
variants = pytest.mark.parametrize("variant", ["paper", "practical"])


@variants
def test_a_candidate_with_no_finite_gradient_loses(variant):
    def gradient(x, _, state):
        seen = co.diagnostics(state)
        is_first_candidate = (seen["stage"] == co.Stage.VALIDATE) & (seen["validation_norm_0"] == 0)
        return jnp.where(is_first_candidate, jnp.nan, x + 1000)

    state = run(co.adaptive_vr(100, 0, variant=variant), gradient, START, 100).state
    assert co.diagnostics(state)["winner"] > 0


@variants
def test_a_path_that_blows_up_does_not_harm_the_other(variant):
    def gradient(x, _, state):
        is_storm = co.diagnostics(state)["stage"] < co.Stage.ADAGRAD
        return jnp.where(
            is_storm, jnp.array([3e38, -3e38]) * jnp.sign(co.sample_index(state) % 3 - 0.5), x
        )

    params, state, _ = run(co.anytime_vr(0, variant=variant), gradient, START, 2000)
    assert_finite(state)
    assert optax.tree.norm(co.eval_params(state, params)) < 1e-2


@pytest.mark.parametrize("tx", [co.adaptive_vr(50, 0), co.anytime_vr(0)])
def test_an_edit_is_reported(tx):
    params, state, _ = run(tx, lambda x, *_: x, START, 10)
    assert co.diagnostics(state)["query_drift"] < 1e-5
    _, state = tx.update(params, state, params + np.array([3.0, 4.0]))
    assert_close(co.diagnostics(state)["query_drift"], 5)
