"""A progress line on standard error, for compiled loops that turn out to be long."""

import math
import sys
import time

QUIET_SECONDS = 3.0
_MOST_REPORTS = 20  # Each stops the loop for a call to the host.


class ProgressLine:
    """Counts its own calls, since a callback with arguments costs several times as much."""

    def __init__(self, ends: list[int]) -> None:
        """`advance` is to be called at those of the step counts `ends` that are `milestones`."""
        self.milestones = ends[:: -math.ceil(len(ends) / _MOST_REPORTS)][::-1]
        self.start()

    def start(self) -> None:
        """The compiled loop that holds this object may run again."""
        self._started, self._passed = time.monotonic(), 0

    def advance(self) -> None:
        steps, total = self.milestones[self._passed % len(self.milestones)], self.milestones[-1]
        self._passed += 1
        seconds = time.monotonic() - self._started
        if seconds >= QUIET_SECONDS:
            line = f"\rminimize: {steps}/{total} steps, {seconds:.0f} s"
            print(line, end="\n" if steps == total else "", file=sys.stderr, flush=True)
