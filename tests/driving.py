"""Plain training loops for the tests."""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import chex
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
    times = np.arange(steps, dtype=np.int32)
    if steps < 1000:
        (params, state), seen = jax.lax.scan(step, start, times)
        return Trace(params, state, seen)
    # In stretches, since XLA may copy all that a scan has stacked on each of its steps.
    stretches = times.reshape(-1, math.gcd(steps, 100))
    (params, state), seen = jax.lax.scan(functools.partial(jax.lax.scan, step), start, stretches)
    return Trace(params, state, jax.tree.map(lambda x: x.reshape(steps, *x.shape[2:]), seen))


def assert_close(actual, expected, tolerance=1e-5):
    """In float64, which NumPy can compare whatever the leaves' dtypes."""
    actual, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (actual, expected))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(actual))
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def rounded_products(mantissa_bits):
    """A product at default precision rounds its float32 operands, as on a TPU (7) or a GPU (10)."""
    bind = jax.lax.dot_general_p.bind

    def rounded(*operands, precision, **options):
        if precision in (None, (jax.lax.Precision.DEFAULT,) * 2):
            operands = [
                jax.lax.reduce_precision(x, 8, mantissa_bits) if x.dtype == np.float32 else x
                for x in operands
            ]
        return bind(*operands, precision=precision, **options)

    jax.clear_caches()
    with mock.patch.object(jax.lax.dot_general_p, "bind", rounded):
        yield
    jax.clear_caches()
