"""Every public transformation, and the small problem that the conformance suite runs them on.

A new method joins the whole suite with one line in `METHODS`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import run

STEPS = 44  # Several epochs of 5, and every stage of a budget of 40.


class Method(NamedTuple):
    factory: Callable
    arguments: dict
    tunable: str  # A float argument that changes the run.

    def __call__(self, **changes):
        return self.factory(**self.arguments | changes)


def method(factory, tunable, **arguments):
    return Method(factory, arguments, tunable)


_ctagd = functools.partial(method, co.ctagd, "learning_rate", learning_rate=0.03, steps_per_epoch=5)
_wrapper = functools.partial(method, base=optax.sgd(0.03, 0.5), steps_per_epoch=5, newton_rate=0.4)
_scaled = functools.partial(method, tunable="step_scale", key=1, step_scale=0.8)

METHODS = {
    "eigentune": method(co.eigentune, "learning_rate", learning_rate=0.01, weight_decay=0.0),
    "scale_by_eigentune": method(co.scale_by_eigentune, "b1", b1=0.5, turn_every=2),
    "averaged": method(co.averaged, "pull", base=optax.sgd(0.5, 0.1), pull=0.6),
    "ctagd": _ctagd(momentum=0.5, weight_decay=0.01),
    "ctagd-paper": _ctagd(variant="paper", newton_rate=0.05, eps=1e-3),
    "curvature_tuned": _wrapper(co.curvature_tuned, "min_curvature", min_curvature=0.5),
    "centroid_newton": _wrapper(  # Noise soon dominates at this rate.
        co.centroid_newton, "weight_power", base=optax.sgd(0.5, 0.1), weight_power=2.0
    ),
    "adaptive_vr": _scaled(co.adaptive_vr, budget=40),
    "adaptive_vr-paper": _scaled(co.adaptive_vr, budget=40, variant="paper"),
    "anytime_vr": _scaled(co.anytime_vr),
    "anytime_vr-rms": _scaled(co.anytime_vr, direction=optax.scale_by_rms()),
    "anytime_vr-paper": _scaled(co.anytime_vr, variant="paper"),
    "normalized_momentum": method(co.normalized_momentum, "beta", learning_rate=0.05, beta=0.3),
    "normalized_storm": method(co.normalized_storm, "beta", learning_rate=0.1, beta=0.3),
    "adagrad_norm": method(co.adagrad_norm, "learning_rate", learning_rate=0.5),
    "reservoir": method(co.reservoir, "weight", key=1, weight=1.0),
}

# These pass a user's base, or the updates themselves, a bad gradient unchanged.
PASS_ON_BAD_GRADIENTS = ("averaged", "curvature_tuned", "centroid_newton", "reservoir")
# These work on whole matrices, and are differentiable.
IN_A_BASIS = ("eigentune", "scale_by_eigentune")

every_method = pytest.mark.parametrize("name", METHODS)


def optimizer(name, **changes):
    """A method, ready to train in any loop."""
    return trainable(name, METHODS[name](**changes))


def trainable(name, tx):
    if name == "reservoir":
        return optax.chain(optax.sgd(0.05), tx)
    if name == "scale_by_eigentune":
        return optax.chain(optax.identity(), tx, optax.scale(-0.01))
    if name == "normalized_storm":  # Most loops here cannot make the promise themselves.
        update = functools.partial(tx.update, same_sample=True)
        return optax.GradientTransformationExtraArgs(tx.init, update)
    return tx


_rng = np.random.default_rng(0)
_SHAPES = {"b": (8,), "s": (), "w": (16, 8)}
_START = {k: np.float32(_rng.uniform(0.3, 0.6, shape)) for k, shape in _SHAPES.items()}
_HESSIAN = {k: np.float32(_rng.uniform(0.4, 2, shape)) for k, shape in _SHAPES.items()}
_NOISE = {k: np.float32(_rng.normal(0, 0.05, (STEPS, *shape))) for k, shape in _SHAPES.items()}


def start(dtype=jnp.float32):
    return {k: jnp.array(leaf, dtype) for k, leaf in _START.items()}


def gradient(params, t, state=None):
    """Of a noisy quadratic, for any part of `start()`."""

    def leaf(k, x):
        noise = jnp.asarray(_NOISE[k], x.dtype)[t % STEPS]
        return jnp.asarray(_HESSIAN[k], x.dtype) * x + noise

    return {k: leaf(k, x) for k, x in params.items()}


def outcome(tx, grad_fn=gradient, params=None, steps=STEPS, **options):
    """The last params and the answer."""
    params, state, _ = run(tx, grad_fn, start() if params is None else params, steps, **options)
    return params, co.eval_params(state, params)


@functools.cache
def plain_outcome(name):
    return jax.device_get(outcome(optimizer(name)))


def step_function(tx, grad_fn=gradient):
    def step(params, state, t):
        updates, state = tx.update(grad_fn(params, t), state, params)
        return optax.apply_updates(params, updates), state

    return step


def loop(step, params, state, steps=range(STEPS)):
    for t in steps:
        params, state = jax.block_until_ready(step(params, state, np.int32(t)))
    return params, state
