"""A progress line on standard error, for compiled loops that turn out to be long."""

import sys
import time

from jax.typing import ArrayLike

QUIET_SECONDS = 3.0


class ProgressLine:
    def __init__(self, total: int) -> None:
        self._total = total
        self._started = time.monotonic()

    def __call__(self, steps: ArrayLike) -> None:
        """Call with 0 when a run starts: the compiled loop that holds this object may run again."""
        if steps == 0:
            self._started = time.monotonic()
        seconds = time.monotonic() - self._started
        if seconds >= QUIET_SECONDS:
            end = "\n" if steps == self._total else ""
            line = f"\rminimize: {steps}/{self._total} steps, {seconds:.0f} s"
            print(line, end=end, file=sys.stderr, flush=True)
