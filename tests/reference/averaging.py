"""Schedule-free averaging in its own variables, in NumPy, while its window only grows."""

import numpy as np


def averaged(gradient_at, z, base, steps, pull, power):
    """Yields y and x after each update. `base(g, z)` is the step from z."""
    x = y = z
    for t in range(steps):
        lead = pull / (1 - pull) * min(t / 500, 1) ** 2  # z is this many times y − x beyond y.
        z = y + lead * (y - x)
        z = z + base(np.asarray(gradient_at(y, t)), z)
        x = x + (power + 1) / (t + 1 + power) * (z - x)
        y = z + lead / (1 + lead) * (x - z)
        yield y, x
