"""Centroid Newton from whole stored epochs, in NumPy, for coordinates that all move."""

import numpy as np
from numpy.linalg import norm


def fit(thetas, grads, weights, newton_rate, trust_radius):
    """Returns the verdict, the Newton point, Ĥ and ḡ."""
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
        verdict = "exact"
    elif recent**0.5 > max(2 * norm(gradient), 0.6 * mean_square**0.5):
        r_squared = 1 - unexplained / (mean_square - norm(gradient) ** 2)
        verdict, newton_rate = "noisy", r_squared**2 * newton_rate
    else:
        verdict = None
    return verdict, centroid - newton_rate * gradient / curvature, curvature, gradient


def train(gradient_at, theta, base, lengths, newton_rate, trust_radius, power, momentum, half_life):
    """Yields the params, the answer, Ĥ and the verdict after each update."""
    leap, point, t = None, None, 0
    for epoch, length in enumerate(lengths):
        anchor, samples = theta, []
        for step in range(length):
            last, grad = theta, np.asarray(gradient_at(theta, t))
            update, t = base(grad), t + 1
            if leap is None:
                samples.append((theta, grad, (step + 1.0) ** power))
            elif step == 1:
                reach = max(lengths) * norm(theta - point)
                update, leap, anchor = update + leap * min(1, reach / norm(leap)), None, theta
            theta, verdict, curvature = theta + update, None, None
            if len(samples) > 2:
                columns = map(np.array, zip(*samples, strict=True))
                verdict, point, curvature, mean = fit(*columns, newton_rate, trust_radius)
            if verdict and step == length - 1:
                theta, velocity = point, point - anchor
                pushes = epoch > 0 and mean @ velocity < 0
                push = momentum * half_life / (half_life + epoch - 1) if pushes else 0
                leap = last - point + push * velocity if verdict == "noisy" else None
            yield theta, point if verdict else theta, curvature, verdict
