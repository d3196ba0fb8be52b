import json
import math

import jax
import numpy as np
import pytest

from benchmarks import data
from benchmarks.convergence import report, tuning, workloads
from benchmarks.convergence.__main__ import main
from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.training import Trainer


def test_the_quick_mode_trains_reports_and_resumes(tmp_path, capsys, monkeypatch):
    main(["--quick", "--runs", str(tmp_path)])
    assert "AdamW, centroid Newton" in capsys.readouterr().out
    assert (tmp_path / "quick" / "convergence.png").read_bytes().startswith(b"\x89PNG")
    records = {path: json.loads(path.read_text()) for path in tmp_path.glob("quick/*.json")}
    assert len(records) == 6
    for record in records.values():
        assert all(tuning.best_loss(curve) < 0.9 * curve[0] for curve in record["test"])

    path, record = records.popitem()
    tuning.save(path, record | {"test": record["test"][:-1]})
    seeds = []
    monkeypatch.setattr(Trainer, "losses", lambda _, __, seed, ___: seeds.append(seed) or [1.0])
    trainer = Trainer(workloads.mlp(data.digits()), METHODS["SGD, constant"])
    result = tuning.complete(path, trainer, 1.0, lambda: None)
    assert seeds == [tuning.SEEDS[-1]]
    assert result["test"] == [*record["test"][:-1], [1.0]]


def test_every_method_keeps_its_state_type():
    workload = workloads.logistic(data.digits())
    for method in METHODS.values():
        trainer, settings = Trainer(workload, method), {"rate": 0.1}
        carry = jax.eval_shape(trainer.start, 0, settings)
        after = jax.eval_shape(trainer.step, carry, settings, trainer.train, trainer.batches(0)[0])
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
