import numpy as np
import pytest

from benchmarks.oracles import KINDS, Oracle
from benchmarks.tables import rates


@pytest.mark.parametrize("method", ["adaptive_vr", "anytime_vr"])
@pytest.mark.parametrize("kind", KINDS)
def test_meets_the_bound_and_the_rate(kind, method):
    curve = rates.curve(
        Oracle(kind, size=8, offset=rates.OFFSETS["near"]),
        method,
        "paper",
        rates.BUDGETS[:3],
        keys=64,
    )
    assert (np.array(curve["mean"]) < curve["bound"]).all()
    has_converged = curve["mean"][-1] <= 2 * rates.FLOOR  # Then there is no slope left to fit.
    assert has_converged or curve["slope_interval"][0] <= curve["table_slope"]
