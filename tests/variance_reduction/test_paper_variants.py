import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ctagd_optax as co
from ctagd_optax.variance_reduction.algorithm_1 import phase_lengths
from tests.driving import assert_close, run
from tests.reference import variance_reduction as reference

RNG = np.random.default_rng(1)
START, NOISE = RNG.normal(size=5), RNG.normal(size=(400, 2, 5))
NEVER = 10**6


def oracle(noisy_from, xp=jnp):
    """Samples before `noisy_from` have so little noise that they pass the test."""

    def gradient(x, sample):
        noise = xp.asarray(NOISE)[sample] * xp.where(sample >= noisy_from, 1.0, 1e-3)
        return xp.tanh(x) * (1 + 0.3 * noise[0]) + xp.sin(2 * x) + noise[1]

    return gradient


def trace(tx, gradient, steps, reservoirs):
    def watch(state, params):
        kept = {name: each.kept_at for name, each in reservoirs(state).items()}
        answer = co.eval_params(state, params)
        return params, co.sample_index(state), answer, co.diagnostics(state), kept

    seen = run(tx, lambda x, _, s: gradient(x, co.sample_index(s)), START, steps, watch).seen
    points, samples, *rest = jax.device_get(seen)
    return np.vstack([START, points]), [0, *samples], *rest


def adaptive_reservoirs(state):
    return {"G": state.first, "V": state.second}


def anytime_reservoirs(state):
    return {"V": state.storm.reservoir, "A": state.adagrad.reservoir}


def our_coins(g, kept):
    return lambda name, _: kept[name][len(g.points) - 1] == len(g.points) - 1


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("budget", "noisy_from", "switch", "scale"),
    [
        (100, 0, 1, 1.0),
        (100, 28, 15, 0.5),
        (100, 40, 21, 1.0),  # The last round.
        (100, NEVER, None, 1.0),
        (6, 0, 1, 1.0),
        (6, NEVER, None, 1.0),
        (7, 0, 1, 1.0),
        (40, 4, 3, 1.0),  # n = 8
        (126, NEVER, None, 2.0),  # n = 27
    ],
)
def test_algorithm_1_follows_the_pseudo_code(budget, noisy_from, switch, scale):
    tx = co.adaptive_vr(budget, 3, step_scale=scale, variant="paper")
    points, samples, answers, diagnostics, kept = trace(
        tx, oracle(noisy_from), budget + 3, adaptive_reservoirs
    )
    g = reference.Oracle(oracle(noisy_from, np))
    output, switched_at = reference.algorithm_1(g, START, budget, our_coins(g, kept), scale)

    used = len(g.points)
    assert switched_at == switch
    assert diagnostics["gradients"][-1] == used <= budget
    assert diagnostics["done"].argmax() == used - 1
    assert list(samples[:used]) == g.samples
    assert_close(
        (points[:used], points[used], answers[-1]), (np.array(g.points), output, output), 1e-9
    )
    assert (points[used:] == points[used]).all()

    # Until the end, the answer is the path's latest iterate.
    path_end = used - 2 * reference.lengths(budget)[1]
    latest = np.minimum(np.arange(1, used), path_end - 1)
    assert_close(answers[: used - 1], points[latest], 1e-9)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("noisy_from", "scale"), [(0, 1.0), (NEVER, 1.0), (0, 0.3)])
def test_algorithm_2_follows_the_pseudo_code(noisy_from, scale):
    tx, rounds = co.anytime_vr(3, step_scale=scale, variant="paper"), 35
    steps = 5 * rounds - 3
    points, samples, answers, _, kept = trace(tx, oracle(noisy_from), steps, anytime_reservoirs)
    g = reference.Oracle(oracle(noisy_from, np))
    reports = reference.algorithm_2(g, START, rounds, our_coins(g, kept), scale)
    assert list(samples[:steps]) == g.samples
    assert_close((points[:steps], answers[1::5]), (np.array(g.points), reports), 1e-9)


def test_n_and_b_are_exact():
    for budget in range(6, 1500):
        assert phase_lengths(budget) == reference.lengths(budget)
    for root in range(2, 812):  # Perfect cubes, up to the int32 limit.
        budget = 4 * root**3 + 2 * root**2
        assert phase_lengths(budget) == (root**3, root**2)
        assert phase_lengths(budget - 1)[0] == root**3 - 1


def assert_same_law(kept, coins, steps):
    """`coins` maps an update to the chance that it replaces the reservoir's point."""
    law = np.zeros(steps)
    for update, chance in coins.items():
        law *= 1 - chance
        law[update] = chance
    counts = np.bincount(kept, minlength=steps)
    assert not counts[law == 0].any()
    assert stats.chisquare(counts[law > 0], len(kept) * law[law > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("method", "noisy_from"), [("adaptive", 0), ("adaptive", 28), ("anytime", 0)]
)
def test_reservoirs_have_the_papers_distribution(method, noisy_from):
    g, coins = reference.Oracle(oracle(noisy_from, np)), {}

    def record(name, chance):
        coins.setdefault(name, {})[len(g.points) - 1] = chance
        return True

    if method == "adaptive":
        reference.algorithm_1(g, START, 100, record)
    else:
        reference.algorithm_2(g, START, 16, record)

    def kept(key):
        tx, reservoirs = co.anytime_vr(key, variant="paper"), anytime_reservoirs
        if method == "adaptive":
            tx, reservoirs = co.adaptive_vr(100, key, variant="paper"), adaptive_reservoirs
        gradient = lambda x, _, state: oracle(noisy_from)(x, co.sample_index(state))  # noqa: E731
        state = run(tx, gradient, jnp.float32(START), len(g.points)).state
        return {name: each.kept_at for name, each in reservoirs(state).items()}

    draws = jax.device_get(jax.vmap(kept)(jnp.arange(6000)))
    for name, each in draws.items():
        assert_same_law(each, coins[name], len(g.points))
    assert abs(np.corrcoef(*draws.values())[0, 1]) < 0.05
