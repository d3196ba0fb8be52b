"""Centroid Newton's move, from a whole stored epoch, in NumPy."""

import numpy as np


def move(thetas, grads, newton_rate, trust_radius):
    """Returns the point to move to and Ĥ, for coordinates that have moved."""
    weights = np.arange(1, len(thetas) + 1) ** 2
    centroid, gradient = (np.average(x, axis=0, weights=weights) for x in (thetas, grads))
    slopes = [
        np.polyfit(x, g, 1, w=weights**0.5)[0] for x, g in zip(thetas.T, grads.T, strict=True)
    ]
    spread = np.average((thetas - centroid) ** 2, axis=0, weights=weights) ** 0.5
    curvature = np.maximum(slopes, abs(gradient) / (trust_radius * spread))
    return centroid - newton_rate * gradient / curvature, curvature
