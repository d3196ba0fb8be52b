"""Eigentune on tall matrices, in NumPy, with every tensor rotated into two whole bases.

A side with a partial basis is completed by any orthogonal complement, whose directions share
their statistics.
"""

import math

import numpy as np
from scipy.linalg import null_space


def rms(x, axis=None):
    return np.sqrt(np.mean(x**2, axis))


def tilt(basis, step):
    square = step.T @ step
    bound = max(1, np.linalg.norm(square @ square) ** 0.25)
    square = square / bound**2
    root = 0.9975 * np.eye(len(square)) - 0.4358 * square + 0.1475 * square @ square
    basis = (basis + step / bound) @ root
    for _ in range(2):
        basis = 1.5 * basis - 0.5 * basis @ basis.T @ basis
    return basis


def flatten(u):
    left, sigma, right = np.linalg.svd(u, full_matrices=False)
    bound = np.sum((sigma / rms(sigma)) ** 8) ** 0.25
    x, weight = sigma / rms(sigma) / bound**0.5, (min((1 + 2 * bound) ** 0.25, 3) - 1) / 2
    for _ in range(2):
        x = x + weight * (2 * x - 4.5 * x**3 + 2.5 * x**5)
    return left * (2 * rms(sigma) * np.sqrt(bound / (1 + 2 * bound)) * x) @ right


class Side:
    def __init__(self, length, rank):
        waves = np.cos(np.pi * np.outer(np.arange(length) + 0.5, np.arange(rank)) / length)
        self.q = np.eye(length) if rank == length else waves / np.linalg.norm(waves, axis=0)
        self.rank, self.image, self.centroid, self.mean = rank, 0 * self.q, 0, 0
        self.scale, self.size, self.cov, self.var = np.zeros((4, length))

    def whole(self):
        return np.hstack([self.q, null_space(self.q.T)])

    def pooled(self, values):
        values[self.rank :] = values[self.rank :].sum() / max(len(values) - self.rank, 1)
        return values

    def relative(self):
        return self.size / self.size.mean() if self.size.any() else 1 + self.size

    def whitening(self, damping=0):
        size = self.relative()
        plain, damped = (size + 5e-4) ** -0.5, (size + 5e-4 + damping) ** -0.5
        return damped * rms(plain * size**0.5) / rms(damped * size**0.5)

    def applied(self, damping=0, power=0):
        factors = self.whitening(damping)
        if power and (pooled := (self.cov * factors).sum() / self.var.sum()) > 0:
            tuning = np.clip(self.cov * factors / self.var / pooled, 0.25, 4) ** -power
            factors = factors * tuning / rms(tuning)
        return factors if self.rank == len(self.q) else np.maximum(factors, factors[-1] / 64)

    def observe(self, x, power, share):
        """`x` is in this side's basis."""
        x = x * np.sqrt(power) / rms(x)
        self.size += share * (self.pooled(np.mean(x**2, 1)) - self.size)
        self.image += share * (self.whole() @ x @ x[: self.rank].T / x.shape[1] - self.image)

    def regress(self, weights, gradient, share):
        lines = [0, weights.shape[1] // 2] if weights.shape[1] < 96 else None
        weights, gradient = weights[:, lines], gradient[:, lines]
        self.centroid += share * (weights - self.centroid)
        self.mean += share * (gradient - self.mean)
        d, e = self.whole().T @ (weights - self.centroid), self.whole().T @ (gradient - self.mean)
        self.cov += 0.02 * (self.pooled(np.mean(d * e, 1)) - self.cov)
        self.var += 0.02 * (self.pooled(np.mean(d * d, 1)) - self.var)

    def turn(self):
        d, moment = self.size[: self.rank], self.q.T @ self.image
        c = (moment + moment.T) / 2 / d.mean()
        c, e = c - np.diag(np.diag(c)), d / d.mean() + 1e-6
        gap, product = e[None] - e[:, None], np.outer(e, e)
        crowd = (c**2 / product).sum(1)
        step = self.q @ (c * gap / (gap**2 + product * np.add.outer(crowd, crowd) / 4 + 1e-18))
        outside = self.image - self.q @ moment
        is_partial = self.rank < len(self.q)
        if is_partial:
            step += outside / np.sqrt(d**2 + (outside**2).sum(0) + (1e-3 * d.mean()) ** 2)
        new, rest, total = tilt(self.q, step), is_partial * self.size[-1], self.size.sum()
        self.q, self.image = new, (self.image - rest * self.q) @ self.q.T @ new + rest * new
        self.size[: self.rank] = np.maximum(np.diag(new.T @ self.image), 0)
        if is_partial:
            left = max(total - self.size[: self.rank].sum(), 0)
            self.size[self.rank :] = left / (len(new) - self.rank)


class Matrix:
    def __init__(self, shape, ranks):
        self.sides = self.rows, self.columns = list(map(Side, shape, ranks))
        self.fast = self.slow = self.level = self.power = self.drift = 0

    def rotated(self, matrix):
        return self.rows.whole().T @ matrix @ self.columns.whole()

    def average(self, g, t, b1, b2, b3, eps, slow_weight):
        own = rms(g, 1), rms(g, 0)
        known = [
            np.maximum(s.scale * (t > 2), x / t**0.5) + eps
            for s, x in zip(self.sides, own, strict=True)
        ]
        whole = rms(known[1])
        rows, columns = (np.minimum(10 * x, whole) for x in known)
        g = g * whole / np.outer(rows, columns)
        held = g / max(rms(own[0] / rows) / 1.5, 1)
        share = 1 / np.clip(min(t - 1, 20 + t / 20), 1, 1 / (1 - b2))
        for side, x in zip(self.sides, own, strict=True):
            side.scale = np.sqrt((1 - share) * side.scale**2 + share * x**2)
        self.fast += max(1 - b1, 1 / t) * (held - self.fast)
        self.slow += (1 - b3) * (slow_weight * g + (g - held) - self.slow)
        return held

    def observe(self, g, theta, share, slow_share, of_noise):
        x, power = self.rotated(g), np.mean(g**2)
        self.rows.observe(x * self.columns.applied(), power, share)
        x = x * self.rows.applied()[:, None]
        self.columns.observe(x.T, power, share)
        self.level += share * (np.mean((x * self.columns.whitening()) ** 2) - self.level)
        self.power += share * (power - self.power)
        ratio = np.mean(self.slow**2) / of_noise / self.power
        self.drift += 0.02 * (np.log(np.clip(ratio, 0.1, 50)) - self.drift)
        self.rows.regress(theta, g, slow_share)
        self.columns.regress(theta.T, g.T, slow_share)

    def fit(self):
        own = np.maximum([np.mean(s.cov * s.whitening()) for s in self.sides], 0)
        plain = np.maximum([s.cov.mean() for s in self.sides], 0)
        covariance = own @ np.clip(own / (plain + 1e-30), 0.05, 20)[::-1]
        return covariance * (self.power / self.level) ** 0.5, sum(s.var.mean() for s in self.sides)

    def direction(self, g, gain, power):
        damping, momentum = 0.2 * max(np.exp(self.drift) - 2, 0), self.fast + self.slow
        u = self.rotated(momentum) * np.outer(*(s.applied(damping, power) for s in self.sides))
        u = gain * (self.power / self.level) ** 0.5 * u
        u = self.rows.whole() @ (flatten(u) + damping * u) / (1 + damping) @ self.columns.whole().T
        u = u / np.maximum(np.maximum.outer(rms(u, 1), rms(u, 0)), 1)
        return np.where(g == 0, momentum.clip(-1, 1) / 2, u)


def train(gradients_at, thetas, steps, rate, ranks, b1, b2, b3, eps, slow_weight, power, every):
    """Yields the weights after each update, for a stack of matrices whose columns are all kept."""
    matrices, peak = [Matrix(theta.shape, ranks) for theta in thetas], 0
    for t in range(1, steps + 1):
        gs = np.asarray(gradients_at(thetas, t - 1))
        largest = abs(gs).max()
        if largest > 100 * peak > 0:
            gs, peak = gs * peak / largest, 10 * peak
        else:
            peak = max(largest, 0.999 * peak * (t > 2))

        longest = min(math.ceil(t / 40), every)
        gap = min(longest, 8)
        shares = max(1 / t, min(1 - 0.92**gap, 0.15)), max(1 / t, 1 - b3**gap)
        for matrix, g, theta in zip(matrices, gs, thetas, strict=True):
            held = matrix.average(g, t, b1, b2, b3, eps, slow_weight)
            if t % gap == 0:
                matrix.observe(held, theta, *shares, slow_weight**2 * (1 - b3) / (1 + b3))
            if t % (longest // gap * gap) == 0:
                matrix.rows.turn()
                matrix.columns.turn()

        gains, powers = np.ones(len(matrices)), [power / 2 * (t > 40)] * len(matrices)
        if t > 40:
            cov, var = np.transpose([matrix.fit() for matrix in matrices])
            gains = np.clip(cov / var * var.sum() / cov.sum(), 0.5, 2) ** (-2 * power)
        thetas = thetas - rate * np.array(list(map(Matrix.direction, matrices, gs, gains, powers)))
        yield thetas
