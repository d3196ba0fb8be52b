import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctagd_optax as co
from ctagd_optax.eigenbasis.sides import Side
from ctagd_optax.eigenbasis.spectrum import flattening
from tests.driving import assert_close, run
from tests.reference import eigentune as reference

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def covariance(rng, eigenvalues):
    axes = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    return (axes * eigenvalues) @ axes.T


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("shape", "ranks", "transposed"), [((7, 5), (7, 5), False), ((70, 12), (32, 12), True)]
)
def test_follows_the_transcription(shape, ranks, transposed):
    """Of two layers, one has faint rows and a gradient that persists, so its whitening fades."""
    rng, steps = np.random.default_rng(0), 340
    left, right = (covariance(rng, np.geomspace(0.2, 3, n)) for n in shape)
    noise, start = rng.normal(size=(steps, 2, *shape)), rng.normal(size=(2, *shape))
    noise[20], noise[30] = 1e6 * noise[20], 5 * noise[30]
    start[1] *= 30
    weights = np.ones((steps, 2, *shape))
    weights[:, 1, 0], weights[50:60, 0, 1] = 1e-3, 0

    def gradient(w, t):
        return jnp.asarray(weights)[t] * (left @ (w + jnp.asarray(noise)[t]) @ right)

    def flip(stack):
        return stack.mT if transposed else stack

    numbers = dict(b1=0.5, b2=0.96, b3=0.93, eps=1e-3, slow_weight=0.8, curvature_power=0.4)  # noqa: C408
    tx = co.eigentune(0.02, weight_decay=0.0, turn_every=8, stacked_axes=1, **numbers)
    _, state, seen = run(tx, lambda w, t, _: flip(gradient(flip(w), t)), flip(start), steps)
    expected = reference.train(gradient, start, steps, 0.02, ranks, *numbers.values(), 8)
    assert_close(flip(seen), np.array(list(expected)), 1e-4)
    assert next(iter(state[0].factors.values())).drift[1] > np.log(2)


@jax.jit
def settled(side, root):
    def step(_, side):
        return side.observed(root, jnp.mean(root**2), jnp.float32(1))[0].turned()

    return jax.lax.fori_loop(0, 300, step, side).basis


@seeded
@given(seed=st.integers(0, 2**32), decades=st.floats(1, 4))
def test_a_whole_basis_reaches_the_eigenvectors(seed, decades):
    root = covariance(np.random.default_rng(seed), np.logspace(0, -decades / 2, 12))
    basis = settled(Side.start(12, 12, True, "float32", "float32"), np.float32(root))
    overlaps = abs(np.linalg.eigh(root @ root.T)[1].T @ basis)
    assert overlaps.max(1).min() > 0.999
    assert_close(basis.T @ basis, np.eye(12))


@seeded
@given(seed=st.integers(0, 2**32))
def test_a_partial_basis_reaches_the_leading_eigenvectors(seed):
    root = covariance(np.random.default_rng(seed), np.geomspace(1, 1e-3, 80))
    basis = settled(Side.start(80, 8, True, "float32", "float32"), np.float32(root))
    leading = np.linalg.eigh(root @ root.T)[1][:, -24:]
    assert basis.shape == (80, 32)
    assert abs(leading.T @ basis).max(1).min() > 0.98
    assert_close(basis.T @ basis, np.eye(32))


@seeded
@given(seed=st.integers(0, 2**32), decades=st.floats(0, 4))
def test_flattening_is_near_its_formula(seed, decades):
    sigma = np.logspace(0, -decades, 24)
    root = covariance(np.random.default_rng(seed), sigma)
    expected = 2 * sigma / np.sqrt(1 + 2 * sigma**2 / np.mean(sigma**2))
    found = np.linalg.eigvalsh(root @ flattening(jnp.float32(root @ root), jnp.float32))[::-1]
    np.testing.assert_allclose(found, expected, rtol=0.2)


def test_curvature_is_near_the_diagonal_of_a_kronecker_hessian():
    rng = np.random.default_rng(0)
    units = np.geomspace(0.4, 2.5, 12)
    left, right = (np.outer(units, units) * covariance(rng, np.geomspace(0.5, 2, 12)) for _ in "lr")
    noise = [np.float32(np.linalg.cholesky(side)) for side in (left, right)]

    def gradient(params, t, _):
        sample = noise[0] @ jax.random.normal(jax.random.key(t), (12, 12)) @ noise[1].T
        return [3 * np.float32(left) @ w @ np.float32(right) + sample for w in params[:1]] + [
            30 * np.float32(left) @ params[1] @ np.float32(right) + sample
        ]

    params, state, _ = run(co.eigentune(0.05), gradient, [jnp.zeros((12, 12))] * 2, 600)
    truth = np.outer(np.diag(left), np.diag(right))
    for estimate, scale in zip(co.curvature(state, params), (3, 30), strict=True):
        assert np.mean(abs(np.log(estimate / (scale * truth))) < np.log(2)) > 0.9


def test_beats_tuned_adam_on_a_rotated_ill_conditioned_quadratic():
    rng = np.random.default_rng(1)
    left, right = (np.float32(covariance(rng, np.geomspace(0.03, 1, 16))) for _ in "lr")

    def loss(w, *_):
        return jnp.sum((left @ (w - 1) @ right) ** 2)

    def best(make):
        def final(rate):
            tx = make(optax.linear_schedule(rate, 0, 300))
            return loss(run(tx, jax.grad(loss), jnp.zeros((16, 16)), 300).params)

        return jax.vmap(final)(jnp.array([0.01, 0.03, 0.1, 0.3, 1])).min()

    assert best(co.eigentune) < best(optax.adam) / 10
