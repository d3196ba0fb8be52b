"""The default variants need no setting but the budget."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from benchmarks.harness.training import Trainer, Trial
from tests.driving import assert_close, run

FACTORIES = {"adaptive_vr": functools.partial(co.adaptive_vr, 1000), "anytime_vr": co.anytime_vr}
both = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)


def noise(t, shape):
    return jax.random.normal(jax.random.key(t), shape)


def answer(tx, gradient, start, steps=1000):
    params, state, _ = run(tx, gradient, start, steps)
    return co.eval_params(state, params)


@both
def test_finds_the_scale_of_the_weights_and_of_each_coordinate(make):
    def relative_error(scale):
        def gradient(x, t, _):
            return jnp.logspace(-3, 3, 6) * (x / scale - 1 + 0.1 * noise(t, x.shape))

        return abs(answer(make(0), gradient, jnp.zeros(6)) / scale - 1).max()

    assert jax.vmap(relative_error)(jnp.logspace(-4, 4, 5)).max() < 0.05


@pytest.mark.parametrize("method", FACTORIES)
@pytest.mark.parametrize(
    ("problem", "limit"),
    [
        ("Poisson regression", -1.5),
        ("Gaussian mean and variance", -0.7),
        ("breast cancer, unscaled", 0.2),
        ("2000 × 8 embedding", 0.1),
    ],
)
def test_trains_problems_that_unit_steps_ruin(method, problem, limit):
    assert Trainer(problem, method).curves([Trial({"rate": 1.0})]) < limit


@both
def test_recovers_from_one_huge_gradient(make):
    def error(at):
        def gradient(x, t, _):
            return jnp.where(t == at, -1e12, x - 1 + 0.1 * noise(t, x.shape))

        return abs(answer(make(0), gradient, jnp.zeros(5)) - 1).max()

    assert jax.vmap(error)(jnp.array([0, 1, 2, 3, 10, 100, 700])).max() < 0.05


@both
def test_backs_out_of_a_region_with_no_gradient(make):
    def gradient(x, t, _):
        return jnp.where((x > 1.05).any(), jnp.nan, x - 1 + 0.1 * noise(t, x.shape))

    assert abs(answer(make(0), gradient, jnp.full(3, -20.0)) - 1).max() < 0.1


@both
def test_a_start_at_the_minimum_is_not_lost(make):
    found = answer(make(0), lambda x, t, _: x + noise(t, x.shape), jnp.zeros(100))
    assert jnp.mean(found**2) < 0.005  # The mean of all the samples would have 0.001.


@both
def test_the_answer_follows_a_late_shift(make):
    def gradient(x, t, _):
        return x - jnp.where(t < 800, 1, -1) + 0.1 * noise(t, x.shape)

    assert abs(answer(make(0), gradient, jnp.zeros(5)) + 1).max() < 0.1


@both
def test_weight_decay_is_decoupled_and_masked(make):
    """An L2 term of this size would be lost beside so steep a loss."""
    tx = make(0, weight_decay=0.3, mask={"decayed": True, "spared": False})

    def gradient(params, t, _):
        return jax.tree.map(lambda x: 1e6 * (x - 1 + noise(t, x.shape)), params)

    found = answer(tx, gradient, {"decayed": jnp.zeros(50), "spared": jnp.zeros(50)})
    assert found["spared"].mean() == pytest.approx(1, abs=0.03)
    assert found["decayed"].mean() == pytest.approx(1 / 1.3, abs=0.05)


def test_the_papers_variant_refuses_weight_decay():
    with pytest.raises(ValueError, match="0 in the paper's variant"):
        co.anytime_vr(0, weight_decay=0.1, variant="paper")


@pytest.mark.parametrize("injected", [False, True])
def test_step_scale_may_be_a_schedule_from_and_to_zero(injected):
    make = optax.inject_hyperparams(co.anytime_vr) if injected else co.anytime_vr
    tx = make(0, step_scale=lambda t: jnp.clip(jnp.minimum(t / 9, 27.0 - t), 0, 1))

    def watch(state, params):
        return params, co.diagnostics(state)["step_length"]

    path, lengths = run(
        tx, lambda x, t, _: x + 0.1 * noise(t, x.shape), jnp.zeros(3), 28, watch
    ).seen
    moves = np.linalg.norm(np.diff(path[:-1], axis=0), axis=1)
    assert not path[0].any()
    assert lengths[-1] == 0
    assert_close(lengths[1:-1] / moves, np.ones(26), 1e-3)


@both
def test_a_constraint_that_is_not_convex_holds_for_the_answer(make):
    sphere = optax.stateless(lambda u, x: (x + u) / jnp.linalg.norm(x + u) - x)

    def gradient(x, t, _):
        return noise(t, x.shape) - jnp.arange(4)

    seen = run(optax.chain(make(0), sphere), gradient, jnp.full(4, 0.5), 400, co.eval_params).seen
    assert_close(np.linalg.norm(seen, axis=1), np.ones(400), 1e-3)


@both
def test_an_active_constraint_does_not_blow_the_steps_up(make):
    box = optax.stateless(lambda u, x: jnp.clip(x + u, -1, 1) - x)
    target = jnp.array([9, -9, 0.3, -0.5])

    def gradient(x, t, _):
        return x - target + 0.3 * noise(t, x.shape)

    assert_close(
        answer(optax.chain(make(0), box), gradient, jnp.zeros(4)), target.clip(-1, 1), 0.05
    )


DIRECTIONS = {
    "adam": optax.scale_by_adam(),
    "momentum, times 1000": optax.chain(optax.trace(0.9), optax.scale(1e3)),
    "muon": optax.contrib.scale_by_muon(),
    "a whole optimizer": optax.adam(1e-3),
    "eigentune": co.scale_by_eigentune(),
}


@pytest.mark.parametrize("direction", DIRECTIONS.values(), ids=DIRECTIONS)
def test_any_direction_needs_no_tuning(direction):
    def relative_error(scale):
        def gradient(x, t, _):
            return jnp.where(t == 50, jnp.nan, x / scale - jnp.eye(4) + 0.1 * noise(t, x.shape))

        found = answer(co.adaptive_vr(1000, 0, direction=direction), gradient, jnp.zeros((4, 4)))
        return abs(found / scale - jnp.eye(4)).max()

    assert jax.lax.map(relative_error, jnp.logspace(-3, 3, 3)).max() < 0.05


def test_the_direction_is_the_users():
    rows = optax.stateless(lambda grads, _: grads * jnp.array([1, 0]))
    found = answer(co.anytime_vr(0, direction=rows), lambda x, *_: x - 1, jnp.zeros(2), 300)
    assert_close(found, np.array([1, 0]), 1e-2)


def test_the_diagnostics_keep_their_names_over_any_direction():
    plain, other = (
        co.diagnostics(co.anytime_vr(0, direction=x).init(jnp.ones((2, 2))))
        for x in (None, co.scale_by_eigentune())
    )
    assert plain.keys() == other.keys()


def test_a_bad_direction_is_refused():
    with pytest.raises(ValueError, match=r"`direction` must be.*scale_by_adam\(\)"):
        co.anytime_vr(0, direction=optax.scale_by_adam)
    with pytest.raises(ValueError, match="None in the paper's variant"):
        co.adaptive_vr(9, 0, direction=optax.scale_by_adam(), variant="paper")
    state = co.anytime_vr(0, direction=optax.identity()).init(1.0)
    with pytest.raises(ValueError, match="another `direction`"):
        co.anytime_vr(0).update(1.0, state, 1.0)
    with pytest.raises(ValueError, match="another `direction`"):
        co.anytime_vr(0, direction=optax.identity()).update(1.0, co.anytime_vr(0).init(1.0), 1.0)


def test_a_direction_may_have_none_for_its_state():
    direction = optax.GradientTransformation(lambda _: None, lambda grads, *_: (grads, None))
    found = answer(co.anytime_vr(0, direction=direction), lambda x, *_: x - 1, jnp.zeros(2), 300)
    assert_close(found, np.ones(2), 1e-2)


def test_a_leaf_that_has_far_to_go_gets_ahead_of_one_that_has_arrived():
    def gradient(params, t, _):
        return [params[0] - 1 + noise(t, (9000,)), params[1] - 1 + noise(t + 999, (100,))]

    path = run(co.anytime_vr(0), gradient, [jnp.ones(9000), jnp.zeros(100)], 40).seen
    body, head = (abs(np.diff(leaf[-5:], axis=0)).mean() for leaf in path)
    assert head > 3 * body


def test_a_late_change_in_the_data_puts_the_final_decay_off():
    def gradient(x, t, _):
        return x - jnp.where(t < 850, 1, -1) + 0.1 * noise(t, x.shape)

    def rate(state, _):
        return co.diagnostics(state)["rate"]

    rates = run(co.adaptive_vr(1000, 0), gradient, jnp.zeros(50), 1000, rate).seen
    assert rates[950] > 2 * rates[849] > 100 * rates[999]
