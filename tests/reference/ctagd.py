"""CT-AGD's published formula, in NumPy and on one flat vector."""

import numpy as np


def ctagd(
    gradient_at, theta, epoch_lengths, *, steps_per_epoch, rate, newton_rate, bounds, quantile, eps,
    gradient, momentum=0.0, weight_decay=0.0, project=lambda theta: theta,
):  # fmt: skip
    """Returns the iterate after each update, and each epoch's Ĥ and γ. Rates are schedules."""
    iterates, curvatures, gammas = [], [], []
    velocity, gamma, count = 0.0, 1.0, 0
    for length in epoch_lengths:
        thetas, grads = [], []
        for t in range(length):
            thetas.append(theta)
            grads.append(gradient_at(theta, count) + weight_decay * theta)
            velocity = momentum * velocity + grads[-1]
            if t < length - 1:
                step = rate(count) / (gamma - (gamma - 1) * t / steps_per_epoch) * velocity
            else:
                moves, changes = np.diff(thetas, axis=0), np.diff(grads, axis=0)
                mask = np.abs(moves) > eps
                secants = np.divide(changes, moves, out=np.zeros_like(moves), where=mask)
                weights = np.arange(1, length)
                curvature = np.clip(weights @ secants / (weights @ mask + eps), *bounds)
                mean = weights @ np.array(grads[1:]) / weights.sum()
                step = (
                    newton_rate(count) * (mean if gradient == "average" else grads[-1]) / curvature
                )
                gamma = np.quantile(curvature, quantile)
                curvatures.append(curvature)
                gammas.append(gamma)
            theta = project(theta - step)
            iterates.append(theta)
            count += 1
    return np.array(iterates), np.array(curvatures), np.array(gammas)
