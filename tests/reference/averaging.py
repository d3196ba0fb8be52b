"""Schedule-free averaging in its own variables, in NumPy, while its window only grows."""

import numpy as np


def averaged(gradient_at, z, base, steps, pull, power):
    """Yields y and x after each update. `base(g, z)` is the step from z."""
    x = y = z
    work = swing = held = 0
    for t in range(steps):
        share = (power + 1) / (t + 1 + power)
        lead = pull / (1 - pull) * min(t / 500, 1) ** 2  # z is this many times y − x beyond y.
        lead *= np.exp(-held)
        z = y + lead * (y - x)
        g = np.asarray(gradient_at(y, t))
        step = base(g, z)

        move, slope = (1 + lead * share) / (1 + lead) * step, g @ (y - x)
        curvature = slope / np.sum((y - x) ** 2) if slope else 0
        work += share * (-g @ move - 2 * curvature * move @ move - work)
        swing += share * (slope - swing)
        is_over = swing > 0 and lead * share * swing > 0.3 * work
        held = np.clip(held + share * (8 if is_over else -1), 0, 10)

        z = z + step
        x = x + share * (z - x)
        y = z + lead / (1 + lead) * (x - z)
        yield y, x
