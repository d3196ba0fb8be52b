import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import data
from benchmarks.convergence import report, tuning, workloads
from benchmarks.convergence.__main__ import main
from benchmarks.convergence.methods import METHODS, trainer
from benchmarks.convergence.training import Trainer
from benchmarks.soap import soap
from benchmarks.steps_to_loss import report as steps_report
from tests.driving import assert_close, run


def test_the_quick_mode_trains_reports_and_resumes(tmp_path, capsys, monkeypatch):
    main(["--quick", "--runs", str(tmp_path)])
    assert "AdamW, centroid Newton" in capsys.readouterr().out
    assert (tmp_path / "quick" / "convergence.png").read_bytes().startswith(b"\x89PNG")
    records = {path: json.loads(path.read_text()) for path in tmp_path.glob("quick/*.json")}
    assert len(records) == 6
    for record in records.values():
        tests = list(record.values())[-len(tuning.SEEDS) :]
        assert all(tuning.best_loss(curve) < 0.9 * curve[0] for curve in tests)

    path, record = records.popitem()
    _, curve = record.popitem()
    path.write_text(json.dumps(record))
    seeds = []
    monkeypatch.setattr(Trainer, "losses", lambda _, __, seed, *___: seeds.append(seed) or curve)
    main(["--quick", "--runs", str(tmp_path)])
    assert seeds == [tuning.SEEDS[-1]]


def test_every_method_keeps_its_state_type():
    workload = workloads.logistic(data.digits())
    for method in METHODS.values():
        each, settings = trainer(workload, method), {"rate": 0.1}
        carry = jax.eval_shape(each.start, 0, settings)
        after = jax.eval_shape(each.step, carry, settings, each.train, each.batches(0, 1)[0])
        assert jax.tree.structure(after) == jax.tree.structure(carry)


@pytest.mark.parametrize("best", [0.04, 0.5, 1.0, 7.0, 25.0])
def test_the_search_brackets_the_best_rate(best):
    losses = {}
    for _ in range(tuning.TRIALS):
        rate = tuning.next_rate(losses, 1.0)
        losses[rate] = abs(math.log(rate / best))
    found = min(losses, key=losses.get)
    assert min(losses) < found < max(losses)
    assert losses[found] < math.log(tuning.STRIDE) / 2


def test_gains_are_counted_to_the_baselines_best_and_a_miss_is_a_miss():
    curves = {
        "baseline": np.r_[8, 7, 6, 5, 4, 3, 9, 9],
        "fast": np.r_[5, 3, 2, 2, 2, 2, 2, 2],
        "diverges": [5, 4, None, None, None, None, None, None],
    }
    row = {"epochs": 2, "methods": {name: {"test": [curve]} for name, curve in curves.items()}}
    assert str(report.gain(row, "fast", "baseline")) == "3.00×"
    assert str(report.gain(row, "diverges", "baseline")) == "miss"


def test_steps_to_a_loss_are_interpolated_and_bounded():
    steps, losses = [100, 400, 1600], np.array([3.0, 2.0, 1.0])
    gains = [str(steps_report.gain(steps, losses, target, 1600)) for target in (4, 2.5, 0.5)]
    assert gains == ["over 16.00×", "8.00×", "under 1.00×"]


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
