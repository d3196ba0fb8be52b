import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import ctagd_optax as co
from benchmarks import data
from benchmarks.harness.workload import Sample
from benchmarks.oracles import KINDS, Oracle
from benchmarks.workloads import small
from tests.driving import assert_close, run
from tests.reference import tuning_free as reference
from tests.variance_reduction import runs
from tests.variance_reduction.classifiers import classifier
from tests.variance_reduction.runs import METHODS


def diagnostics_of(tx, oracle, steps, shared):
    def gradient(x, t, state):
        return oracle.gradient(x, co.sample_key(state) if shared else jax.random.key(t))

    def watch(state, params):
        answer = co.eval_params(state, params)
        return co.diagnostics(state) | {"answer": answer, "params": params}

    return jax.device_get(run(tx, gradient, oracle.start(), steps, watch).seen)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("budget", [None, 400])
@pytest.mark.parametrize("cancels", [False, True])
def test_follows_the_transcription(budget, cancels):
    rng = np.random.default_rng(0)
    start, noise = rng.normal(size=12), jnp.asarray(rng.standard_t(3, (400, 2, 12)))

    def gradient(x, sample):
        return jnp.expm1(x - 1) + 2 * noise[sample, 0] + (not cancels) * noise[sample, 1] * x

    tx = co.adaptive_vr(budget, 0) if budget else co.anytime_vr(0)
    found = run(tx, lambda x, _, state: gradient(x, co.sample_index(state)), start, 400).seen
    stages, expected = zip(*reference.path(gradient, start, 400, budget), strict=True)
    assert_close(found, np.array(expected), 1e-7)
    assert "trial 3" in stages
    assert ("close" in stages) == cancels


def test_sharing_a_sample_pays_where_its_noise_cancels():
    problem = small.log_rates()

    def loss(shared):
        def gradient(x, t, state):
            key = jax.random.key(jnp.where(shared, co.sample_index(state), t))
            return jax.grad(problem.loss)(x, Sample(None, key, t))

        return problem.score(run(co.adaptive_vr(2000, 0), gradient, problem.start(0), 2000).params)

    with_storm, without = jax.vmap(loss)(jnp.array([True, False]))
    assert with_storm < without / 2


@pytest.mark.parametrize("bad", [jnp.nan, 1e9])
def test_one_bad_gradient_in_a_trial_or_a_pair_spoils_nothing(bad):
    def error(at):
        def gradient(x, t, state):
            noisy = x - 1 + jax.random.normal(co.sample_key(state), x.shape)
            return jnp.where(t == at, bad, noisy)

        params, state, _ = run(co.anytime_vr(0), gradient, jnp.zeros(20), 600)
        return jnp.mean((co.eval_params(state, params) - 1) ** 2)

    assert jax.vmap(error)(jnp.r_[126:136, 254:264]).max() < 0.03


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("kind", "shared"), [*((k, True) for k in KINDS), (KINDS[1], False)])
def test_half_the_gradients_of_the_paper_variant_suffice(method, kind, shared):
    oracle = Oracle(kind, noise=0.5, size=12, offset=1.5)
    practical, paper = (
        runs.scores(oracle, runs.ours(method, variant), budget, 32, shared=shared)["gradient_norm"]
        for variant, budget in (("practical", 600), ("paper", 1200))
    )
    assert practical.mean() <= paper.mean()


def accuracies(problem, method, budget, keys):
    """Per key, the answer's test accuracy in a stock loop, and the best of `params` at 50 times."""

    @jax.jit
    def run(problem, key):
        def step(state, sample):
            return state.apply_gradients(grads=problem.gradient(state.params, sample)), None

        def stretch(state, samples):
            state, _ = jax.lax.scan(step, state, samples)
            return state, problem.accuracy(state.params)

        method_key, data_key = jax.random.split(key)
        tx = method(budget, method_key)
        state = TrainState.create(apply_fn=problem.model.apply, params=problem.start(), tx=tx)
        samples = jax.random.split(data_key, (50, budget // 50))
        state, along_the_path = jax.lax.scan(stretch, state, samples)
        answer = co.eval_params(state.opt_state, state.params)
        return problem.accuracy(answer), jnp.max(along_the_path)

    answers, path_bests = np.transpose([run(problem, jax.random.key(k)) for k in range(keys)])
    return answers, path_bests


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.long_run
def test_the_answer_is_no_lottery(method):
    problem = classifier(data.digits(), hidden=(32,), batch=32)
    answers, path_bests = accuracies(problem, runs.ours(method), 1050, keys=40)
    assert answers.min() >= np.median(answers) - 3
    assert np.median(answers) >= np.median(path_bests) - 2
    assert np.median(answers) > 93


@pytest.mark.parametrize(
    ("budget", "kind", "shared"),
    [(budget, KINDS[1], budget % 2) for budget in (6, 7, 129, 130, 131, 301)]
    + [(300, KINDS[0], 1)],
)
def test_adaptive_vr_ends_on_its_answer_at_exactly_the_budget(budget, kind, shared):
    seen = diagnostics_of(co.adaptive_vr(budget, 0), Oracle(kind), budget + 2, shared)
    assert seen["done"].argmax() == budget - 1
    assert seen["gradients"][-1] == budget
    assert (seen["params"][budget - 1 :] == seen["answer"][budget - 1]).all()


@pytest.mark.parametrize("tx", [co.adaptive_vr(3000, 0), co.anytime_vr(0)], ids=METHODS)
def test_storm_gets_gradients_only_if_it_can_use_them(tx):
    def share(kind, shared):
        stages = diagnostics_of(tx, Oracle(kind, noise=2.0), 3000, shared)["stage"]
        return np.mean(stages[:-1] != co.Stage.MOMENTUM)

    assert share("average-smooth", shared=True) > 0.2
    assert share("average-smooth", shared=False) < 0.02
    assert share("standard-smooth", shared=True) < 0.02


def test_sharing_samples_that_have_kinks_does_little_harm():
    """As in a ReLU network, a short step changes some entries of a sample's gradient by a lot."""

    def error(shared):
        def kinked(x, t, state):
            sample = jnp.where(shared, co.sample_index(state), t)
            return jnp.sign(x - jax.random.normal(jax.random.key(sample), x.shape))

        return jnp.linalg.norm(run(co.adaptive_vr(4000, 0), kinked, jnp.ones(200), 4000).params)

    with_storm, without = jax.vmap(error)(jnp.array([True, False]))
    assert with_storm < 1.3 * without


def test_without_noise_the_answer_is_not_held_back_by_the_average():
    oracle = Oracle("noiseless", offset=2.0)
    assert runs.scores(oracle, runs.ours("adaptive_vr"), 2000, 1)["gradient_norm"] < 2e-3


def test_a_loop_that_stops_early_gets_better_than_its_last_iterate():
    oracle = Oracle("average-smooth")
    seen = diagnostics_of(co.adaptive_vr(4000, 0), oracle, 2000, shared=False)
    answer, last = (jax.vmap(oracle.loss)(seen[name][1000:]) for name in ("answer", "params"))
    assert answer.mean() < last.mean() / 2


@pytest.mark.parametrize("tx", [co.adaptive_vr(3000, 0), co.anytime_vr(0)], ids=METHODS)
def test_storm_is_kept_while_noise_dominates_and_its_corrections_are_exact(tx):
    def share(noise):
        def gradient(x, _, state):
            return x + noise * jax.random.normal(co.sample_key(state), x.shape)

        stages = run(tx, gradient, jnp.ones(10), 3000, lambda s, _: s.turn.stage).seen
        return jnp.isin(stages, jnp.array([co.Stage.STORM_OPEN, co.Stage.STORM_CLOSE])).mean()

    assert jax.vmap(share)(jnp.array([1, 0.3, 0.1])).min() > 0.2


@pytest.mark.parametrize("shared", [True, False])
def test_anytime_vr_keeps_its_answer_current(shared):
    seen = diagnostics_of(co.anytime_vr(0), Oracle("average-smooth"), 20_000, shared)
    renewals = np.flatnonzero(np.diff(seen["answer"], axis=0).any(axis=1))
    assert (np.diff(renewals) <= 10 + renewals[:-1] / 50).all()
    assert np.mean(~seen["is_training_point"]) < 0.05


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1e-2, 1e6])
def test_the_scale_of_the_loss_hardly_matters(method, scale):
    def scaled(budget, key):
        return optax.chain(optax.scale(scale), runs.ours(method)(budget, key))

    plain, other = (
        runs.scores(Oracle("average-smooth"), each, 1000, 16)["gradient_norm"].mean()
        for each in (runs.ours(method), scaled)
    )
    assert other == pytest.approx(plain, rel=0.3)


@pytest.mark.parametrize(
    ("method", "variant", "copies"),
    [(METHODS[0], "paper", 6), (METHODS[1], "paper", 12), *((m, "practical", 6) for m in METHODS)],
)
def test_copies_of_the_params(method, copies, variant):
    state = runs.ours(method, variant)(100, 0).init(jnp.ones(1000))
    assert optax.tree.size(state) // 1000 == copies
