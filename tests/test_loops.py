import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from ctagd_optax.loops import programs, progress
from tests.driving import assert_close, run

START = jnp.array([3.0, -2.0, 1.0])
STORM = co.normalized_storm(0.1, 0.1)


def noisy(x, key):
    return x + jax.random.normal(key, x.shape)


def over_batches(tx, grad_fn, batches):
    def step(carry, t):
        return co.batch_step(tx, lambda p: grad_fn(p, jax.random.key(t)), *carry), None

    return jax.lax.scan(step, (START, tx.init(START)), jnp.arange(batches))[0]


def test_additive_noise_cancels_in_storms_difference_behind_weight_decay():
    """With β = 0, v stays the true gradient plus the first sample's noise."""
    tx = optax.chain(optax.add_decayed_weights(0.5), co.normalized_storm(0.1, beta=0.0))
    params, state = over_batches(tx, noisy, 20)
    first_noise = jax.random.normal(jax.random.key(0), START.shape)
    assert_close(state[1].estimator.value, 1.5 * params + first_noise)
    assert co.diagnostics(state)["gradients"] == 39


def test_both_gradients_see_one_dropout_mask():
    def dropped_out(x, key):
        return jax.random.bernoulli(key, 0.5, x.shape) * 1.0

    _, state = over_batches(co.normalized_storm(0.1, beta=0.0), dropped_out, 20)
    assert_close(state.estimator.value, dropped_out(START, jax.random.key(0)))


@pytest.mark.parametrize("tx", [optax.adam(0.1), co.anytime_vr(0), co.adaptive_vr(20, 0)])
def test_batch_step_traces_grad_fn_once_and_returns_the_last_aux(tx):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def grad_fn(params):
        return params, {"at": params}

    step = jax.jit(lambda *args: co.batch_step(tx, grad_fn, *args, has_aux=True))
    params, state, seen = START, tx.init(START), []
    for _ in range(16):
        params, state, aux = step(params, state)
        seen.append((co.diagnostics(state).get("gradients", len(seen) + 1), aux["at"]))
    path = np.vstack([START, run(tx, lambda p, *_: p, START, 32).seen])
    for gradients, at in seen:
        assert_close(at, path[gradients - 1], 1e-4)


@pytest.mark.parametrize("tx", [co.anytime_vr(0), co.adaptive_vr(20, 0), STORM])
def test_batch_steps_second_update_needs_little_more_scratch_space(tx):
    params = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 4

    def copies(step):
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
            params, jax.eval_shape(tx.init, params)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes / (4 * 4 * 512**2)

    once = copies(lambda params, state: tx.update(params, state, params, same_sample=True))
    assert copies(lambda *args: co.batch_step(tx, lambda p: p, *args)) < once + 2.1


def test_batch_step_without_jit_matches_and_compiles_nothing_new(caplog):
    params, state = START, STORM.init(START)
    for t in range(6):
        with jax.log_compiles(t > 2):
            grad_fn = lambda p, t=t: noisy(p, jax.random.key(t))  # noqa: E731
            params, state = co.batch_step(STORM, grad_fn, params, state)
    assert not caplog.records
    assert_close(params, over_batches(STORM, noisy, 6)[0])


@pytest.mark.parametrize("which", [0, 1])
def test_a_pair_with_one_bad_gradient_is_dropped_whole(which):
    def gradient(x, t, _):
        return jnp.where(t == 3 + which, jnp.nan, x + t)

    watch = lambda state, _: state.estimator.value  # noqa: E731
    seen = run(STORM, gradient, START, 7, watch, extra=lambda _: {"same_sample": True}).seen
    assert_close(seen[4], seen[2], 0)
    assert (seen[6] != seen[2]).all()


def test_a_pair_split_over_two_batches_is_dropped():
    """`apply_if_finite` rejects the second gradient, so the next batch finds the pair open."""
    tx = optax.apply_if_finite(STORM, 5)
    params, state = co.batch_step(tx, lambda p: p, START, tx.init(START))
    params, state = co.batch_step(tx, lambda p: p / (p == START).all(), params, state)
    params, state = co.batch_step(tx, lambda p: p + 100, params, state)
    assert_close(state.inner_state.estimator.value, START, 0)


def test_multi_steps_around_storm_is_refused():
    tx = optax.MultiSteps(co.anytime_vr(0), 2)
    with pytest.raises(ValueError, match="inside `grad_fn`"):
        co.batch_step(tx, lambda p: p, START, tx.init(START))
    with pytest.raises(ValueError, match="inside `grad_fn`"):
        co.minimize(noisy, START, tx, 10)


def test_minimize_follows_sample_key_and_stops_when_done():
    calls = []

    def counted(x, key):
        jax.debug.callback(lambda: calls.append(1))
        return noisy(x, key)

    tx = co.adaptive_vr(100, 4, variant="paper")
    result = co.minimize(counted, START, tx, 1000, monitor=jnp.linalg.norm)
    by_hand = run(tx, lambda x, _, state: noisy(x, co.sample_key(state)), START, 100)
    jax.effects_barrier()
    assert_close(result.params, by_hand.params, 1e-4)
    assert len(calls) == result.history["steps"][-1] == 3 * 21 + 1 + 2 * 8
    assert_close(result.history["monitor"][-1], jnp.linalg.norm(result.params))


def test_minimize_goes_on_while_another_group_trains():
    tx = optax.partition({"a": co.adaptive_vr(10, 0), "b": optax.sgd(0.5)}, {"a": "a", "b": "b"})
    result = co.minimize(lambda p, _: p, {"a": 1.0, "b": 1.0}, tx, 20)
    assert result.params["b"] == 0.5**20


@pytest.mark.parametrize("make", [lambda key: co.adaptive_vr(60, key), co.anytime_vr])
def test_minimize_under_vmap_over_keys(make):
    answers = jax.vmap(lambda key: co.minimize(noisy, START, make(key), 60).params)(jnp.arange(3))
    assert_close(answers[2], co.minimize(noisy, START, make(2), 60).params, 1e-4)
    assert not np.allclose(answers[0], answers[1])


def test_minimize_shows_progress_on_long_runs_only(capsys, monkeypatch):
    def errors():
        jax.block_until_ready(co.minimize(noisy, START, optax.sgd(0.1), 50))
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert errors() == ""  # There is no terminal.
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "QUIET_SECONDS", np.inf)
    assert errors() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert re.findall(r"(\d+)/50 steps", errors()) == [str(-(-5 * n // 2)) for n in range(1, 21)]


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.chain(optax.clip(9.0), tx)])
def test_batch_step_gets_end_of_epoch_through_multi_steps(wrap):
    tx = wrap(optax.MultiSteps(co.ctagd(0.1, 100), 1))
    _, state = co.batch_step(tx, lambda p: p, START, tx.init(START), end_of_epoch=True)
    assert co.diagnostics(state)["epoch"] == 1
    chex.assert_trees_all_equal_structs(state, tx.init(START))


@pytest.mark.parametrize(
    "wrap", [co.averaged, co.centroid_newton, lambda x: co.curvature_tuned(x, 9)]
)
def test_a_multi_steps_base_gets_extra_arguments(wrap):
    tx = wrap(optax.MultiSteps(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()), 1))
    _, state = co.batch_step(tx, lambda p: p, START, tx.init(START), value=3.0)
    assert optax.tree.get(state.base, "best_value") == 3


def test_storm_keeps_its_promise_through_a_wrapper_that_takes_no_keywords():
    tx = optax.contrib.split_real_and_imaginary(STORM)
    result = co.minimize(lambda z, _: z - 1j, jnp.zeros(1, jnp.complex64), tx, 11)
    assert abs(result.params - 0.5j) < 1e-6


def test_minimize_sees_a_change_in_what_its_function_closes_over(caplog):
    @dataclasses.dataclass  # And so unhashable.
    class Gradient:
        target: object

        def __call__(self, x, key):
            return x - self.target

    grad_fn, tx = Gradient(None), optax.sgd(0.5)
    for call, grad_fn.target in enumerate([1.0, 5.0, np.float32([2, 3, 4]), np.float32([7, 6, 5])]):
        with jax.log_compiles(call == 3):
            assert_close(co.minimize(grad_fn, START, tx, 40).params, grad_fn.target + 0 * START)
    assert "XLA compilation" not in caplog.text  # Other arrays share one program.


@pytest.mark.parametrize("tx", [optax.adam(0.1), co.anytime_vr(0), STORM])
def test_minimize_goes_on_from_a_result(tx):
    whole = co.minimize(noisy, START, tx, 60)
    second = co.minimize(noisy, co.minimize(noisy, START, tx, 38), tx, 22)
    assert_close((second.params, second.opt_state), (whole.params, whole.opt_state))
    assert second.history["steps"][-1] == 60


def test_minimize_runs_adam_then_lbfgs_and_records_the_loss():
    def rosenbrock(x, key):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    first = co.minimize(jax.value_and_grad(rosenbrock), START, optax.adam(0.1), 100)
    second = co.minimize(jax.value_and_grad(rosenbrock), first, optax.lbfgs(), 100)
    assert first.history["loss"][0] == rosenbrock(START, None)
    assert second.history["loss"][0] == pytest.approx(rosenbrock(first.params, None))
    assert_close(second.params, np.ones(3), 1e-4)
    with pytest.raises(ValueError, match="value_and_grad"):
        co.minimize(jax.grad(rosenbrock), START, optax.lbfgs(), 5)


def test_minimize_takes_a_gradient_that_is_a_pair_for_no_loss():
    result = co.minimize(lambda p, _: p, (1.0, START), optax.sgd(0.5), 2)
    assert_close(result.params, (0.25, START / 4))


def test_minimize_has_no_callback_to_keep_it_from_the_persistent_cache(monkeypatch):
    texts = []
    monkeypatch.setattr(programs, "_first_like", lambda x: texts.append(x.text) or x)
    co.minimize(noisy, START, optax.sgd(0.1), 50)
    assert len(texts) == 1
    assert "custom_call" not in texts[0]
