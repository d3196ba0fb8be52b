"""Centroid Newton's fit, from a whole stored epoch, in NumPy, for coordinates that all move."""

import numpy as np
from numpy.linalg import norm


def fit(thetas, grads, weights, newton_rate, trust_radius):
    """Returns the share of the step to take, the Newton point and Ĥ."""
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
    if unexplained < 1e-4 * mean_square:
        share = 1.0
    elif recent**0.5 > max(2 * norm(gradient), 0.6 * mean_square**0.5):
        share = (1 - unexplained / (mean_square - norm(gradient) ** 2)) ** 2
    else:
        share = 0.0
    return share, centroid - newton_rate * gradient / curvature, curvature
