import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run

START = jnp.array([3.0, -2.0])
variants = pytest.mark.parametrize("variant", ["paper", "practical"])


@pytest.mark.parametrize("bad", [jnp.nan, 1e6])
def test_a_candidate_with_a_large_gradient_or_no_finite_one_loses(bad):
    def gradient(x, _, state):
        seen = co.diagnostics(state)
        is_first_candidate = (seen["stage"] == co.Stage.VALIDATE) & (seen["validation_norm_0"] == 0)
        return jnp.where(is_first_candidate, bad, x + 1000)

    state = run(co.adaptive_vr(36, 0, variant="paper"), gradient, START, 36).state
    assert co.diagnostics(state)["winner"] == 1


@variants
def test_a_path_that_blows_up_does_not_harm_the_other(variant):
    def gradient(x, _, state):
        stage = co.diagnostics(state)["stage"]
        is_storm = (stage >= co.Stage.STORM_START) & (stage <= co.Stage.STORM_CLOSE)
        x = x + 1e-3 * jax.random.normal(co.sample_key(state), x.shape)  # Or STORM would not run.
        return jnp.where(
            is_storm, jnp.array([3e38, -3e38]) * jnp.sign(co.sample_index(state) % 3 - 0.5), x
        )

    params, state, _ = run(co.anytime_vr(0, variant=variant), gradient, START, 2000)
    chex.assert_tree_all_finite(state)
    assert optax.tree.norm(co.eval_params(state, params)) < 1e-2


@pytest.mark.parametrize(
    "tx", [co.adaptive_vr(50, 0, variant="paper"), co.anytime_vr(0, variant="paper")]
)
def test_an_edit_is_reported(tx):
    params, state, _ = run(tx, lambda x, *_: x, START, 10)
    assert co.diagnostics(state)["query_drift"] < 1e-5
    _, state = tx.update(params, state, params + np.array([3.0, 4.0]))
    assert_close(co.diagnostics(state)["query_drift"], 5)


@variants
def test_a_finished_run_goes_on_under_a_larger_budget(variant):
    def gradient(x, key):
        return x - 3 + 0.1 * jax.random.normal(key, x.shape)

    first = co.minimize(gradient, START, co.adaptive_vr(20, 0, variant=variant), 20)
    second = co.minimize(gradient, first, co.adaptive_vr(3000, 0, variant=variant), 3000)
    assert first.history["done"][-1]
    assert second.history["done"][-1]
    assert 1000 < second.history["gradients"][-1] <= 3000
    assert abs(second.params - 3).max() < abs(first.params - 3).max() / 2
