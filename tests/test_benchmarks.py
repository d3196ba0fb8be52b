import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import reporting
from benchmarks.cost import h100
from benchmarks.harness import tuning
from benchmarks.harness.gain import gain
from benchmarks.harness.training import Trainer, Trial
from benchmarks.optimizers import METHODS
from benchmarks.soap import soap
from benchmarks.workloads import DROP_IN
from tests.driving import assert_close, run


def test_a_method_is_tuned_and_tested_and_no_run_is_made_twice(monkeypatch):
    trainer = Trainer("little data", "AdamW", 40)
    result = tuning.tuned(trainer, {"warm_up": (0.0, 0.5)}, shares=(0.5, 1))
    assert result["steps"] == [20, 40]
    assert all(whole < half < 1 for half, whole in result["test"])
    assert len({whole for _, whole in result["test"]}) == 3
    assert trainer.path.is_relative_to(reporting.runs())

    monkeypatch.setattr(Trainer, "_run", None)
    assert tuning.tuned(trainer, {"warm_up": (0.0, 0.5)}, shares=(0.5, 1)) == result


def test_runs_in_lanes_are_the_runs_made_alone():
    trials = [Trial({"rate": 0.01, "horizon": 10}, 1), Trial({"rate": 0.03, "horizon": 20}, 2)]
    alone, together = (Trainer("little data", "AdamW", 20) for _ in range(2))
    together.lanes = 3
    assert_close(together._run(trials), [alone._run([trial])[0] for trial in trials], 1e-4)


@pytest.mark.parametrize(
    ("workload", "method"),
    [
        *(("little data", x) for x in METHODS if "SGD," not in x and "Muon," not in x),
        *((x, "AdamW") for x in DROP_IN if x != "recurrent network"),
    ],
)
def test_a_step_keeps_the_type_of_what_it_carries(workload, method):
    trainer = Trainer(workload, method, 16)
    settings = {name: values[0] for name, values in trainer.method.choices.items()}
    lanes, order = trainer.arguments([Trial(settings | {"rate": 0.1, "horizon": 16})])
    carry = trainer.start.eval_shape(lanes)
    after = trainer.step.eval_shape(carry, lanes, order, trainer.splits.train, 0)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), carry, after)
    )


@pytest.mark.parametrize("best", [0.04, 0.5, 1.0, 7.0, 25.0])
def test_the_search_finds_the_best_rate_and_every_choice_that_helps(best):
    def losses(candidates):
        return [abs(math.log(x["rate"] / best)) + abs(x["a"] - 2) + x["b"] for x in candidates]

    found = tuning.search(losses, 1.0, {"a": (0, 1, 2), "b": (1, 0, 5)})
    assert abs(math.log2(found.pop("rate") / best)) < 0.26
    assert found == {"a": 2, "b": 0}


def result(steps, *curves):
    return {"steps": steps, "test": curves}


def test_gains_are_counted_to_the_baselines_best_and_a_miss_is_a_bound():
    steps = [1, 2, 3, 4, 5, 6, 7]
    baseline = result(steps, *[[8, 7, 6, 5, 4, 3, 9]] * 2)
    assert str(gain(result(steps, *[[5, 3, 2, 2, 2, 2, 2]] * 2), baseline)) == "3.00× (3.00–3.00)"
    assert str(gain(result(steps, *[[5, 4, *[None] * 5]] * 2), baseline)) == "under 0.86×"


def test_steps_to_a_loss_are_interpolated_and_have_students_interval():
    ours = result([100, 400, 1600], *[[3.0, 2.0, 1.0]] * 3)
    assert str(gain(ours, result([1600], *[[4]] * 3))) == "over 16.00×"
    # Gains of 2, 4 and 8, and 4.303 is the quantile of t with 2 degrees of freedom.
    low, high = 4 * 2 ** (4.303 / 3**0.5 * np.array([-1, 1]))
    found = gain(ours, result([1600], [1.5], [2], [2.5]))
    assert_close(np.float64(re.findall(r"[\d.]+", str(found))), np.array([4, low, high]), 5e-3)


def test_the_h100_model_counts_the_trips_of_a_loop():
    def doubled(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x)

    text = jax.jit(doubled, donate_argnums=0).lower(jnp.ones(1000)).compile().as_text()
    total = h100.Work(*np.sum(list(h100.work(h100.parse(text), "ENTRY", ())), 0))
    assert total.moved == pytest.approx(5 * 2 * 4000, rel=0.02)


def test_soap_is_adam_in_the_eigenbases():
    """Gradients that share their singular vectors are diagonal there."""
    rng = np.random.default_rng(0)
    left, right = (np.float32(np.linalg.qr(rng.normal(size=(4, 4)))[0]) for _ in "lr")
    values = jnp.float32(np.array([8, 4, 2, 1]) * rng.uniform(0.9, 1.1, (26, 4)))
    weights = run(
        soap(0.1, weight_decay=0.0),
        lambda _, t, __: left * values[t] @ right,
        jnp.zeros((4, 4)),
        26,
    ).params
    adam = run(optax.adam(0.1, 0.95, 0.95), lambda _, t, __: values[t + 1], jnp.zeros(4), 25).params
    assert_close(np.diag(left.T @ weights @ right.T), adam, 1e-3)
