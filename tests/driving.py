"""Plain training loops for the tests."""

from typing import NamedTuple

import jax
import numpy as np
import optax


class Trace(NamedTuple):
    params: object
    state: object
    seen: object  # What `watch` saw after each update, stacked.


def run(tx, grad_fn, params, steps, watch=lambda state, params: params, state=None, extra=None):
    """`grad_fn(params, t, state)` gives gradient t, and `extra(t)` its keywords."""

    def step(carry, t):
        params, state = carry
        keywords = extra(t) if extra else {}
        updates, state = tx.update(grad_fn(params, t, state), state, params, **keywords)
        params = optax.apply_updates(params, updates)
        return (params, state), watch(state, params)

    start = params, tx.init(params) if state is None else state
    (params, state), seen = jax.lax.scan(step, start, np.arange(steps, dtype=np.int32))
    return Trace(params, state, seen)


def assert_close(actual, expected, tolerance=1e-5):
    def check(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_finite(tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        assert np.isfinite(np.asarray(leaf, np.float64)).all(), jax.tree_util.keystr(path)
