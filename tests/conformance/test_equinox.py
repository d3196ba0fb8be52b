import equinox as eqx
import jax
import numpy as np

import ctagd_optax as co
from tests.conformance.methods import STEPS, every_method, gradient, optimizer, plain_outcome, start
from tests.driving import assert_close


class Model(eqx.Module):
    weights: dict
    activation: object = jax.nn.relu  # Filtered to a `None` leaf.


@every_method
def test_a_filtered_module_trains_and_its_state_can_be_saved(name, tmp_path):
    tx, model = optimizer(name), Model(start())
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, t):
        grads = Model(gradient(model.weights, t), None)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    for t in range(STEPS):
        model, state = step(model, state, np.array(t))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    fresh = tx.init(eqx.filter(model, eqx.is_array))
    answer = co.eval_params(eqx.tree_deserialise_leaves(tmp_path / "state.eqx", fresh), model)
    assert answer.activation is model.activation
    assert_close((model.weights, answer.weights), plain_outcome(name), 1e-4)
