"""The default CT-AGD and centroid Newton, from whole stored epochs, for weights that all move."""

import numpy as np
from numpy.linalg import norm

from tests.reference.averaging import Average


def fit(weights, thetas, grads, trust_radius):
    """Returns θ̄, ḡ, the slopes, Ĥ, the share of the Newton step, and whether the fit is exact."""
    centroid, gradient = (np.average(x, axis=0, weights=weights) for x in (thetas, grads))
    slopes = np.array(
        [np.polyfit(x, g, 1, w=weights**0.5)[0] for x, g in zip(thetas.T, grads.T, strict=True)]
    )
    spread = np.average((thetas - centroid) ** 2, axis=0, weights=weights) ** 0.5
    curvature = np.maximum(slopes, abs(gradient) / (trust_radius * spread))

    squares, recent = norm(grads, axis=1) ** 2, 0.0
    for count, square in enumerate(squares, start=1):
        recent += min(10 / count, 1) * (square - recent)
    mean_square = np.average(squares, weights=weights)
    residuals = grads - gradient - slopes * (thetas - centroid)
    unexplained = np.average(norm(residuals, axis=1) ** 2, weights=weights)
    is_exact = unexplained < 1e-4 * mean_square
    is_noisy = recent**0.5 > max(2 * norm(gradient), 0.6 * mean_square**0.5)
    r_squared = 1 - unexplained / (mean_square - norm(gradient) ** 2)
    return centroid, gradient, slopes, curvature, max(is_exact, is_noisy * r_squared**2), is_exact


def path(gradient_at, start, base, longest, ends, newton_rate, radius=3.0, power=2.0, bounds=None):
    """Yields y, x and the share of any Newton step, after each update. `bounds` are γ's."""
    average, samples, t = Average(start), [], 0
    gamma = headroom = factor = 1.0
    for update in range(ends[-1] + 1):
        y, is_last, jump, share = average.y, update in ends, 0.0, 0.0
        g = seen = np.asarray(gradient_at(y, update))
        stride = np.clip(longest // 16, 1, 4) if update > ends[0] else 1
        if update and (is_last or (longest - 1 - t) % stride == 0):
            samples.append(((t + 1.0) ** power, y, g, average.recent))
        if is_last:
            weights, thetas, grads, lengths = map(np.array, zip(*samples, strict=True))
            centroid, mean, slopes, curvature, share, is_exact = fit(weights, thetas, grads, radius)
            if is_exact:
                share *= average.trend < 0
            else:
                is_dying = average.recent < 0.4 * np.average(lengths, weights=weights)
                share *= (share <= 0.8 and not is_dying) * np.exp(-average.held)
            target = centroid - newton_rate * mean / curvature
            jump = share * (target - y) * ((y - centroid) * (target - y) > 0)
            seen = np.where(jump != 0, (1 - share) * g, g)
            if is_exact and share:
                average.forget(0)
            if bounds:
                gamma = min(np.quantile(slopes.clip(*bounds[1:]), bounds[0]), 1)
            samples = []

        slope = average.step(g, lambda _, seen=seen: base(seen), factor, jump)
        t = 0 if is_last else t + 1
        headroom = np.clip(headroom * {-1: 1.02, 0: 1, 1: 0.5}[np.sign(slope)], 1, 1 / gamma)
        allowed = headroom / (average.reach if average.trend < -0.35 else 1)
        factor = min(1 / (gamma - (gamma - 1) * t / longest), allowed)
        yield average.y, average.x, share
