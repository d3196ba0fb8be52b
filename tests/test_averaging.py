"""`averaged`, and centroid Newton where it must do as well."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run
from tests.reference import averaging as reference

both = pytest.mark.parametrize("wrap", [co.averaged, lambda base: co.centroid_newton(base, 50)])


def noisy(x, t, _=None):
    return x + jax.random.normal(jax.random.key(t), x.shape, x.dtype)


def answers(tx, grad_fn, start, steps):
    return run(tx, grad_fn, start, steps, co.eval_params).seen


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("pull", "power"), [(0.7, 2.0), (0.0, 0.0), (0.9, 1.0)])
def test_follows_the_transcription_with_a_base_that_decays_its_own_iterate(pull, power):
    tx = co.averaged(
        optax.chain(optax.add_decayed_weights(0.2), optax.sgd(0.4)), pull=pull, weight_power=power
    )
    seen = run(tx, noisy, jnp.ones(30), 600, lambda s, p: (p, co.eval_params(s, p))).seen
    expected = reference.averaged(
        noisy, np.ones(30), lambda g, z: -0.4 * (g + 0.2 * z), 600, pull, power
    )
    assert_close(seen, tuple(map(np.array, zip(*expected, strict=True))), 1e-9)


@both
def test_the_answer_is_good_after_every_update(wrap):
    base = optax.sgd(0.3)
    ours, alone = (
        np.sum(answers(tx, noisy, jnp.ones(50), 400)[100:] ** 2, 1) for tx in (wrap(base), base)
    )
    assert ours.max() < alone.min() / 2


@both
@pytest.mark.parametrize("seed", range(3))
def test_a_schedule_to_zero_is_not_undone(wrap, seed):
    rng = np.random.default_rng(seed)
    x = jnp.float32(rng.normal(size=(200, 8)))
    y = x @ jnp.float32(rng.normal(size=8))

    def loss(w, *_):
        return abs(x @ w - y).mean()

    tx = wrap(optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.3, 50, 1000)))
    assert loss(answers(tx, jax.grad(loss), jnp.zeros(8), 1000)[-1]) < 1e-5


@both
def test_the_answer_follows_a_late_shift(wrap):
    def shifting(x, t, _):
        return noisy(x, t) - 5 * (t >= 1900)

    base = optax.sgd(0.1)
    ours, alone = (
        np.sum((answers(tx, shifting, jnp.zeros(50), 2000)[-1] - 5) ** 2)
        for tx in (wrap(base), base)
    )
    assert ours < alone


@both
def test_clean_progress_is_not_held_back(wrap):
    base, hessian = optax.sgd(0.01), jnp.array([[1.0, 0.5], [0.5, 1.0]])
    ours, alone = (
        np.linalg.norm(answers(tx, lambda x, *_: hessian @ x, jnp.array([1.0, 0]), 1000)[-1])
        for tx in (wrap(base), base)
    )
    assert ours < 1.3 * alone


def projection(project):
    return optax.stateless(lambda updates, params: project(params + updates) - params)


@both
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


@both
@pytest.mark.parametrize("held", [1.0, 1e30, np.nan])
def test_a_frozen_leafs_gradient_has_no_say(wrap, held):
    tx = wrap(optax.selective_transform(optax.sgd(0.3), freeze_mask=(False, True)))

    def answer(frozen):
        start = jnp.zeros(4), jnp.ones(2)
        return answers(tx, lambda p, t, _: (noisy(p[0], t), jnp.full(2, frozen)), start, 200)

    assert_close(answer(held), answer(0.0), 0)


@both
def test_an_update_at_which_the_base_stands_still_is_not_averaged_in(wrap):
    def every_other_bad(x, t, _):
        return jnp.where(t % 2, jnp.nan, noisy(x, t // 2))

    tx = wrap(optax.apply_if_finite(optax.sgd(0.3), 5))
    skipping = answers(tx, every_other_bad, jnp.ones(5), 48)
    assert_close(skipping[1::2], answers(tx, noisy, jnp.ones(5), 24))


def test_a_method_that_averages_for_itself_is_left_alone():
    pair = co.averaged(co.anytime_vr(0)), co.anytime_vr(0)
    assert_close(*(answers(tx, noisy, jnp.ones(3), 60) for tx in pair), 0)


@both
@pytest.mark.parametrize("momentum", [0.9, 0.97, 0.99, 0.999])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_base_with_momentum_stays_stable(wrap, momentum, noise):
    hessian = jnp.geomspace(0.01, 10, 30)

    def gradient(x, t, _):
        return hessian * x + noise * noisy(0 * x, t)

    def loss(make, share_of_stable_rate):
        tx = make(optax.sgd(share_of_stable_rate * (1 + momentum) / 5, momentum))
        answer = answers(tx, gradient, jnp.ones(30), 3000)
        return (answer[-300:] ** 2 @ hessian).mean()

    shares = jnp.array([0.01, 0.1, 0.5, 0.9])
    ours, alone = (jax.vmap(loss, (None, 0))(make, shares) for make in (wrap, lambda base: base))
    assert (ours < 1.3 * alone + 1e-20).all()
