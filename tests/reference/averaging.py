"""Schedule-free averaging in its own variables, in NumPy, while its window only grows."""

import numpy as np


def averaged(gradient_at, z, base, steps, pull, power):
    """Yields y and x after each update. `base(g, z)` is the step from z."""
    x = y = z
    for t in range(steps):
        z = z + base(np.asarray(gradient_at(y, t)), z)
        x = x + (power + 1) / (t + 1 + power) * (z - x)
        y = z + pull * (x - z)
        yield y, x
