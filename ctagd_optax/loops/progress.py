"""A progress line in a terminal or a notebook, for loops that turn out to be long."""

import sys
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_REPORTS = 20  # Each stops the device for a moment.


def stops(steps: int) -> Iterator[int]:
    """Step counts up to `steps`. When the caller comes back from one, it is reported."""
    started = time.monotonic()
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    for stop in sorted({-(-steps * (i + 1) // _REPORTS) for i in range(_REPORTS)}):
        yield stop
        seconds = time.monotonic() - started
        if is_watched and seconds >= QUIET_SECONDS:
            line = f"\rminimize: {stop}/{steps} steps, {seconds:.0f} s"
            print(line, end="\n" if stop == steps else "", file=sys.stderr, flush=True)
