"""The pseudo-code of Jiang, Wang and Li's Algorithms 1 and 2, in NumPy.

`replaces(name, probability)` tosses a reservoir's coin, for the point just queried.
"""

import itertools

import numpy as np

norm = np.linalg.norm


class Oracle:
    """Draws samples in order, and records every query."""

    def __init__(self, gradient):
        self.gradient, self.points, self.samples = gradient, [], []
        self.draw = itertools.count().__next__

    def __call__(self, x, sample=None):
        self.points.append(x)
        self.samples.append(self.draw() if sample is None else sample)
        return self.gradient(x, self.samples[-1])


def normalize(v):
    return v / norm(v) if v.any() else v


def lengths(budget):
    def ceil_two_thirds(k):
        return next(b for b in itertools.count() if b**3 >= k**2)

    n = 1
    while 4 * (n + 1) + 2 * ceil_two_thirds(n + 1) <= budget:
        n += 1
    return n, ceil_two_thirds(n)


def algorithm_1(g, x, budget, replaces, scale=1.0):
    """Returns the output and the round of the switch. X_G is validated at the end, as we do."""
    n, b = lengths(budget)
    eta_d, eta_s, beta_s, eta_v = n**-0.5, n**-0.75, n**-0.5, n ** (-2 / 3)
    switch, total = None, 0.0
    for t in range(1, n + 1):
        if switch is None:
            first, second = g(x), g(x)
            if norm(first - second) <= n**-0.5:
                v, eta = first, eta_d
            else:
                switch, v, eta = t, g(x), eta_s
        else:
            v, eta = (1 - beta_s) * v + beta_s * g(x), eta_s
        total += eta
        if replaces("G", eta / total):
            x_g = x
        x = x - scale * eta * normalize(v)
    previous = None
    for t in range(n + 1, 2 * n + 1):
        if t == n + 1:
            v = g(x)
        else:
            sample = g.draw()
            old = g(previous, sample)
            v = g(x, sample) + (1 - eta_v) * (v - old)
        if replaces("V", 1 / (t - n)):
            x_v = x
        previous, x = x, x - scale * eta_v * normalize(v)
    mean_g, mean_v = (np.mean([g(point) for _ in range(b)], axis=0) for point in (x_g, x_v))
    return x_g if norm(mean_g) <= norm(mean_v) else x_v, switch


def algorithm_2(g, x, rounds, replaces, scale=1.0):
    """Returns the report Z at the end of each round."""
    x_v = x_a = r_v = r_a = z = x
    previous = v_n = a_n = mean_v = mean_a = None
    b, total, n, reports = 1.0, 0.0, 1, []
    for t in range(1, rounds + 1):
        eta = beta = t ** (-2 / 3)
        total += eta
        sample = g.draw()
        if t == 1:
            v = g(x_v, sample)
        else:
            old = g(previous, sample)
            v = g(x_v, sample) + (1 - beta) * (v - old)
        if replaces("V", eta / total):
            r_v = x_v
        gradient = g(x_a)
        b = np.sqrt(b**2 + norm(gradient) ** 2)
        if replaces("A", 1 / t):
            r_a = x_a
        previous, x_v = x_v, x_v - scale * eta * normalize(v)
        x_a = x_a - scale * gradient / b
        if t > n:
            mean_v, mean_a = mean_v + g(v_n) / n, mean_a + g(a_n) / n
        if t == 2 * n:
            z = v_n if norm(mean_v) <= norm(mean_a) else a_n
            n *= 2
        if t == n:
            v_n, a_n, mean_v, mean_a = r_v, r_a, 0.0, 0.0
        reports.append(z)
    return np.array(reports)
