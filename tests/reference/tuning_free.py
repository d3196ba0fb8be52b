"""The default variance reduction with its default direction, in NumPy, for finite gradients."""

import numpy as np

from tests.reference.averaging import Average


def path(gradient_at, start, steps, budget=None):
    """Yields what each gradient was for, and the next params. `gradient_at(x, sample)` is one."""
    average, origin = Average(start, 0.9, 0.0, 4.0), np.asarray(start, float)
    v = squares = total = 0 * origin
    distance, weights, descent, usual, unit, size = 1e-6, 0.0, 0.0, 1.0, np.inf, 0.0
    stage, sample, changed_at, large = "momentum", 0, 0, 0
    for t in range(steps):
        n, at_x = t + 1, stage in ("trial 1", "trial 2")
        y, g = average.y, np.asarray(gradient_at(average.x if at_x else average.y, sample))

        unit = min(unit, abs(g).max()) if n <= 2 else unit
        large = large + 1 if abs(g).max() / unit > 3 * usual else 0
        clipped = min(abs(g).max() / unit, usual * np.sqrt(n + 100))
        usual = np.sqrt(usual**2 + newest(n) * (clipped**2 - usual**2))
        g = g * clipped / abs(g).max() * (t > 0)

        rate = 0.0
        if t and stage in ("momentum", "open"):
            v = v + (stage == "momentum") * max(0.1, 1 / t) * (g - v)
            squares = squares + newest(max(t - changed_at, 1)) * (g**2 - squares)
            direction = np.clip(v / np.sqrt(squares + 1e-24), -1, 1)
            rate = distance / np.sqrt(1 + t / SLOWING)
            rate *= min((budget - t) / ((budget - changed_at) * DECAYING), 1) ** 2 if budget else 1
            before = average.y
            average.step(
                g, lambda _, x=rate / (size or 1) * direction: -x, counts_drift=True, drifts=n > 4
            )
            if n <= 4:
                move = (average.y - before) * (size or 1) / rate
                size = max(size, move @ move / abs(move).sum())
        changed_at = t if large == 4 else changed_at

        stride = min(t // 64 + 1, 8)
        if t and stage == "momentum" and t % stride == 0:
            total, descent = total + stride * rate * g, descent + stride * rate * g @ (origin - y)
            bound = descent / abs(total).sum()
            weights = max(weights, np.sqrt(np.mean(y**2))) if n <= 4 else weights
            distance = max(
                distance,
                2e-3 * weights * (n <= 4),
                min(SHARE * bound, 10 * distance),
                min(4 * bound, 1.15 * distance, 0.05 * weights),
            )

        v = {
            "trial 0": g,
            "trial 1": v - g,
            "trial 2": v + g,
            "trial 3": v - g,
            "open": (1 - 4 / n) * (v - g),
            "close": v + g,
        }.get(stage, v)
        left, is_behind = abs(v).max() / usual, average.trend < 0
        after = {
            "momentum": n in (128, 256, 512, 1024) and "trial 0",
            "trial 0": "trial 1",
            "trial 1": left < 0.5 and not is_behind and "trial 2",
            "trial 2": "trial 3",
            "trial 3": left < 0.03 and "open",
            "open": average.trend >= -0.7 and "close",
            "close": left < 0.5 and average.trend >= -0.7 and "open",
        }[stage] or "momentum"
        if stage == "trial 3" or (stage != "momentum" and after == "momentum"):
            v = 0 * v
        if (stage, after) == ("trial 3", "open") or n == budget:
            average.y = average.x
        yield stage, average.x if after in ("trial 1", "trial 2") else average.y
        stage, sample = after, sample + (after not in ("trial 1", "trial 3", "close"))


SHARE, SLOWING, DECAYING = 0.5, 200, 0.25


def newest(count):
    return min(5 / count, max(1 / count, 0.03))
