"""Eigentune on one matrix, in NumPy, with every tensor rotated into two whole bases.

A side with a partial basis is completed by any orthogonal complement, whose directions share
their statistics.
"""

import math

import numpy as np
from scipy.linalg import null_space


def tilt(basis, step):
    square = step.T @ step
    bound = max(1, np.linalg.norm(square @ square) ** 0.25)
    square = square / bound**2
    root = 0.9975 * np.eye(len(square)) - 0.4358 * square + 0.1475 * square @ square
    return polish((basis + step / bound) @ root)


def polish(basis):
    return 1.5 * basis - 0.5 * basis @ basis.T @ basis


def capped(u):
    return u / max(1, np.sqrt(np.mean(u**2)))


def flatten(u):
    left, sigma, right = np.linalg.svd(u, full_matrices=False)
    unit = np.sqrt(np.mean(sigma**2))
    bound = np.sum((sigma / unit) ** 8) ** 0.25
    x, weight = sigma / unit / bound**0.5, (min((1 + 2 * bound) ** 0.25, 3) - 1) / 2
    for _ in range(2):
        x = x + weight * (2 * x - 4.5 * x**3 + 2.5 * x**5)
    return left * (2 * unit * np.sqrt(bound / (1 + 2 * bound)) * x) @ right


class Side:
    def __init__(self, length, rank):
        waves = np.cos(np.pi * np.outer(np.arange(length) + 0.5, np.arange(rank)) / length)
        self.q = np.eye(length) if rank == length else waves / np.linalg.norm(waves, axis=0)
        self.rank, self.moment, self.sketch = rank, np.zeros((rank, rank)), 0 * self.q
        self.size, self.cov, self.var = np.zeros((3, length))

    def whole(self):
        return np.hstack([self.q, null_space(self.q.T)])

    def row_means(self, entries):
        means = entries.mean(1)
        means[self.rank :] = means[self.rank :].sum() / max(len(means) - self.rank, 1)
        return means

    def relative(self):
        return self.size / self.size.mean() + 1e-4 if self.size.any() else 1.0001 + self.size

    def observe(self, x, mean_square, share):
        """`x` is in this side's basis."""
        x = x * np.sqrt(mean_square / np.mean(x**2))
        head = x[: self.rank]
        self.size += share * (self.row_means(x**2) - self.size)
        self.moment += share * (head @ head.T / x.shape[1] - self.moment)
        self.sketch += share * (self.whole() @ x @ head.T / x.shape[1] - self.sketch)

    def turn(self):
        d = np.diag(self.moment)
        if self.rank < len(self.q):
            outside = self.sketch - self.q @ self.q.T @ self.sketch
            lengths = np.sqrt(d**2 + (outside**2).sum(0) + (1e-3 * d.mean()) ** 2)
            self.q, self.sketch = tilt(self.q, 2 * outside / lengths), 0 * self.q
        c, d = (self.moment - np.diag(d)) / d.mean(), np.maximum(d / d.mean(), 0) + 1e-6
        gap, product = d[None] - d[:, None], np.outer(d, d)
        crowd = (c**2 / product).sum(1)
        damping = product * np.add.outer(crowd, crowd) / 4 + 1e-18
        w = tilt(np.eye(self.rank), c * gap / (gap**2 + damping))
        self.q, self.moment = polish(self.q @ w), w.T @ self.moment @ w
        self.size[: self.rank] = np.maximum(np.diag(self.moment), 0)

    def tuning(self, power):
        pooled = self.cov.sum() / self.var.sum() if self.cov.sum() > 0 else None
        h = np.clip(self.cov / self.var / pooled, 0.25, 8) if pooled else np.ones_like(self.cov)
        return h**-power / np.sqrt(np.mean(h ** (-2 * power)))


def train(gradient_at, theta, steps, rate, ranks, b1, b2, b3, slow_weight, power, every):
    """Yields the weights after each update, for a matrix with no more columns than rows."""
    rows, columns = (Side(n, rank) for n, rank in zip(theta.shape, ranks, strict=True))
    fast = slow = centroid = level = unit = 0

    def rotated(matrix):
        return rows.whole().T @ matrix @ columns.whole()

    def scale():
        return np.sqrt(level * np.outer(rows.relative(), columns.relative()))

    for t in range(1, steps + 1):
        s1, s2, s3 = (max(1 - decay, 1 / t) for decay in (b1, b2, b3))
        g = np.asarray(gradient_at(theta, t - 1))
        rms = np.sqrt(np.mean(g**2))
        unit = unit or rms
        g = g / rms * (np.clip(rms / unit, 0.1, 10) if rms < 100 * unit else 1)
        unit *= min(rms / unit, 10) ** s2

        rows.observe(rotated(g) / np.sqrt(columns.relative()), np.mean(g**2), s2)
        columns.observe(rotated(g).T / np.sqrt(rows.relative()), np.mean(g**2), s2)
        whitened = rotated(g) ** 2 / np.outer(rows.relative(), columns.relative())
        level += s2 * (whitened.mean() - level)
        fast, slow = fast + s1 * (g - fast), slow + s3 * (g - slow)
        centroid = centroid + s3 * (theta - centroid)

        if t % min(math.ceil(t / 40), every) == 0:
            moved, change = rotated(theta - centroid), rotated(g - slow) / scale()
            for side, d, e in ((rows, moved, change), (columns, moved.T, change.T)):
                side.cov += 0.15 * (side.row_means(d * e) - side.cov)
                side.var += 0.15 * (side.row_means(d * d) - side.var)
                side.turn()

        u = rotated(fast + slow_weight * (1 - b3**t) * slow) / scale()
        if t > 40:
            u = u * np.outer(rows.tuning(power), columns.tuning(power))
        u = capped(flatten(capped(u)))
        theta = theta - rate * rows.whole() @ u @ columns.whole().T
        yield theta
