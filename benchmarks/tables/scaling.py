"""How eigentune's gain on a transformer moves with its width and with the length of the run."""

from itertools import product
from typing import Any

from benchmarks import reporting
from benchmarks.harness.training import Trainer
from benchmarks.harness.tuning import tuned
from benchmarks.tables import steps
from benchmarks.workloads import SCALED

LONGEST = "width 48, 1600 steps"  # The smaller transformer in the table of steps.
CELLS = list(product([*SCALED, LONGEST], ("AdamW", "Muon", "eigentune")))
SHARES = (0.3, 0.5, 0.75, 1)


def measure(workload: str, method: str, lanes: int = 9) -> Any:
    """The rate and the weight decay are tuned. The rest is as tuned for the table of steps."""
    known = reporting.load("steps")["rows"]["transformer"][method]
    if workload == LONGEST:
        return known
    choices = {name: (value,) for name, value in known["settings"].items() if name != "rate"}
    trainer = Trainer(workload, method, lanes=lanes)
    return tuned(
        trainer, choices | {"weight_decay": (0.1, 0.01)}, SHARES if method == "eigentune" else (1,)
    )


tables = steps.gains
