import subprocess
import sys

import jax
import numpy as np

import ctagd_optax as co
from tests.conformance import checkpoints
from tests.conformance.methods import METHODS, STEPS, loop, optimizer, start, step_function


def test_a_run_resumed_in_a_new_process_continues_bit_for_bit(tmp_path):
    expected = {}
    for name in METHODS:
        tx = optimizer(name)
        step, run, t = jax.jit(step_function(tx)), (start(), tx.init(start())), 0
        # Stop in mid-epoch, or else after one gradient of a validation.
        validated = False
        while t < 18 or not validated:
            validated = "vr-paper" not in name or run[1].stage == co.Stage.VALIDATE
            run, t = loop(step, *run, [t]), t + 1
        checkpoints.save(tmp_path / name, tx, run)
        (tmp_path / name / "t").write_text(str(t))
        assert t < STEPS - 1
        expected[name] = jax.tree.leaves(loop(step, *run, range(t, STEPS)))

    subprocess.run([sys.executable, "-m", checkpoints.__name__, tmp_path], check=True, timeout=600)
    for name, leaves in expected.items():
        for kind in checkpoints.FORMATS:
            resumed = np.load(tmp_path / name / f"{kind}.npz").values()
            assert [x.tobytes() for x in resumed] == [x.tobytes() for x in leaves], (name, kind)
