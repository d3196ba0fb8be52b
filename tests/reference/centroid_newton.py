"""Centroid Newton's fit, from a whole stored epoch, in NumPy, for coordinates that all move."""

import numpy as np
from numpy.linalg import norm


def fit(thetas, grads, weights, now, newton_rate, trust_radius):
    """Returns the share of ḡ/Ĥ to take, the move from `now`, and Ĥ."""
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
    share = 1.0 if is_exact else is_noisy * r_squared**2
    origin = centroid if is_exact and not is_noisy else now
    return share, origin - now - share * newton_rate * gradient / curvature, curvature
