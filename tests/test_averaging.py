"""`averaged`, and the epoch methods where they must do as well."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from benchmarks import data
from benchmarks.models import MLP
from tests.driving import assert_close, run
from tests.reference import averaging as reference

WRAPPERS = {
    "averaged": co.averaged,
    "centroid_newton": lambda base: co.centroid_newton(base, 50),
    "curvature_tuned": lambda base: co.curvature_tuned(base, 50),
}
each = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def noisy(x, t, _=None):
    return x + jax.random.normal(jax.random.key(t), x.shape, x.dtype)


def answers(tx, grad_fn, start, steps):
    return run(tx, grad_fn, start, steps, co.eval_params).seen


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("pull", "power"), [(0.7, 2.0), (0.0, 0.0), (0.9, 0.0)])
def test_follows_the_transcription_with_a_base_that_decays_the_weights(pull, power):
    tx = co.averaged(
        optax.chain(optax.add_decayed_weights(0.2), optax.sgd(0.4)), pull=pull, weight_power=power
    )
    seen = run(tx, noisy, jnp.ones(30), 600, lambda s, p: (p, co.eval_params(s, p))).seen
    average, expected = reference.Average(np.ones(30), pull, power), []
    for t in range(600):
        g = np.asarray(noisy(average.y, t))
        average.step(g, lambda point, g=g: -0.4 * (g + 0.2 * point))
        expected.append((average.y, average.x))
    assert_close(seen, tuple(map(np.array, zip(*expected, strict=True))), 1e-9)


@each
def test_the_answer_is_good_after_every_update(wrap):
    base = optax.sgd(0.3)
    ours, alone = (
        np.sum(answers(tx, noisy, jnp.ones(50), 400)[100:] ** 2, 1) for tx in (wrap(base), base)
    )
    assert ours.max() < alone.min() / 2


@each
@pytest.mark.parametrize("seed", range(3))
def test_a_schedule_to_zero_is_not_undone(wrap, seed):
    rng = np.random.default_rng(seed)
    x = jnp.float32(rng.normal(size=(200, 8)))
    y = x @ jnp.float32(rng.normal(size=8))

    def loss(w, *_):
        return abs(x @ w - y).mean()

    tx = wrap(optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.3, 50, 1000)))
    assert loss(answers(tx, jax.grad(loss), jnp.zeros(8), 1000)[-1]) < 1e-5


@each
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_answer_follows_a_late_shift(wrap, rate):
    def shifting(x, t, _):
        return noisy(x, t) - 5 * (t >= 1900)

    base = optax.sgd(rate)
    ours, alone = (
        np.sum((answers(tx, shifting, jnp.zeros(50), 2000)[-1] - 5) ** 2)
        for tx in (wrap(base), base)
    )
    assert ours < alone


@each
def test_clean_progress_is_not_held_back(wrap):
    base, hessian = optax.sgd(0.01), jnp.array([[1.0, 0.5], [0.5, 1.0]])
    ours, alone = (
        np.linalg.norm(answers(tx, lambda x, *_: hessian @ x, jnp.array([1.0, 0]), 1000)[-1])
        for tx in (wrap(base), base)
    )
    assert ours < 1.3 * alone


def projection(project):
    return optax.stateless(lambda updates, params: project(params + updates) - params)


@each
@pytest.mark.parametrize("where", ["after", "in the base", "not convex"])
def test_a_constraint_holds_for_the_answer(wrap, where):
    base, box = optax.sgd(0.3), projection(lambda x: jnp.maximum(x, 0.1))
    sphere = projection(lambda x: x / jnp.linalg.norm(x))
    tx = {
        "after": optax.chain(wrap(base), box),
        "in the base": wrap(optax.chain(base, box)),
        "not convex": optax.chain(wrap(base), sphere),
    }[where]
    seen = answers(tx, noisy, jnp.full(4, 0.5), 200)
    if where == "not convex":
        assert_close(np.linalg.norm(seen, axis=1), np.ones(200))
    else:
        assert seen.min() >= 0.1 - 1e-6


@each
@pytest.mark.parametrize("held", [1.0, 1e30, np.nan])
def test_a_frozen_leafs_gradient_has_no_say(wrap, held):
    tx = wrap(optax.selective_transform(optax.sgd(0.3), freeze_mask=(False, True)))

    def answer(frozen):
        start = jnp.zeros(4), jnp.ones(2)
        return answers(tx, lambda p, t, _: (noisy(p[0], t), jnp.full(2, frozen)), start, 200)

    assert_close(answer(held), answer(0.0), 0)


@each
def test_an_update_at_which_the_base_stands_still_is_not_averaged_in(wrap):
    def every_other_bad(x, t, _):
        return jnp.where(t % 2, jnp.nan, noisy(x, t // 2))

    tx = wrap(optax.apply_if_finite(optax.sgd(0.3), 5))
    skipping = answers(tx, every_other_bad, jnp.ones(5), 48)
    assert_close(skipping[1::2], answers(tx, noisy, jnp.ones(5), 24))


def test_a_method_that_averages_for_itself_is_left_alone():
    pair = co.averaged(co.anytime_vr(0)), co.anytime_vr(0)
    assert_close(*(answers(tx, noisy, jnp.ones(3), 60) for tx in pair), 0)


@each
@pytest.mark.long_run
def test_a_base_with_momentum_is_not_left_behind(wrap):
    """With no flat direction, the whole path oscillates, and a Newton step could feed that."""

    def loss(make, momentum, share_of_stable_rate, noise, flattest):
        hessian = flattest * (10 / flattest) ** jnp.linspace(0, 1, 30)

        def gradient(x, t, _):
            return hessian * x + noise * noisy(0 * x, t)

        tx = make(optax.sgd(share_of_stable_rate * (1 + momentum) / 5, momentum))
        return (answers(tx, gradient, jnp.ones(30), 3000)[-300:] ** 2 @ hessian).mean()

    cases = np.float32(
        list(
            itertools.product(
                [0.9, 0.97, 0.99, 0.999], [0.01, 0.1, 0.5, 0.9], [0, 0.1], [0.01, 0.3]
            )
        )
    )
    ours, alone = (
        jax.vmap(functools.partial(loss, x))(*cases.T) for x in (wrap, lambda base: base)
    )
    assert not cases[~(ours < 1.3 * alone + 1e-20)].tolist()


@each
@pytest.mark.long_run
def test_it_is_ahead_where_bias_and_not_noise_limits_the_base(wrap):
    """An autoencoder, at about the largest rate that it bears."""
    x = jnp.asarray(data.digits()[0].inputs)
    model = MLP((32, 8, 32), 64, jnp.tanh)

    def loss(params, rows=...):
        return jnp.mean((jax.nn.sigmoid(model.apply(params, x[rows])) - x[rows]) ** 2)

    def gradient(params, t, _):
        return jax.grad(loss)(params, jax.random.randint(jax.random.key(t), (64,), 0, len(x)))

    def losses(tx):
        seen = answers(tx, gradient, model.init(jax.random.key(0), x[:1]), 1500)
        return jax.vmap(loss)(jax.tree.map(lambda leaf: leaf[499::250], seen))

    base = optax.sgd(1.0, 0.9)
    first, *later = losses(wrap(base)) / losses(base)
    assert first < 1.005  # The outer momentum is only just in.
    assert max(later) < 1
