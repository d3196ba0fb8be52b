"""Averaging with an outer momentum, in NumPy, with x and y kept as they are written."""

import numpy as np


class Average:
    def __init__(self, start, momentum=0.8, power=1.0, speed_up=2.4):
        self.speed_up = speed_up
        self.x = self.y = np.asarray(start, float)
        self.momentum, self.span = momentum, (power + 1) / (1 - momentum)
        self.age = self.far = self.trend = self.recent = self.usual = self.work = self.swing = (
            self.held
        ) = 0.0

    @property
    def beta(self):
        return self.momentum * min(self.age / 500, 1) ** 2 * np.exp(-self.held)

    @property
    def reach(self):
        return min(self.speed_up * (1 - self.beta), 1)

    def forget(self, kept):
        self.age *= kept
        self.x = self.y + kept * (self.x - self.y)

    def step(self, g, base, factor=1.0, jump=0.0, counts_drift=False, drifts=True):
        """`base(point)` is the base's step from a point. Returns the slope."""
        share, lead = self.span / (self.age + self.span), self.y - self.x
        drift, reach = self.beta * share, factor * self.reach
        drifted = drifts * drift * lead
        move = jump + reach * base(self.y + (jump + drift * lead) / reach)
        move, rest = (move + drifted, 0) if counts_drift else (move, drifted)
        slope, memory = g @ lead, 3 / (self.age + 3)
        if not move.any():
            return slope

        curvature = slope / (lead @ lead) if lead.any() else 0
        self.work += memory * (-g @ move - 2 * curvature * move @ move - self.work)
        self.swing += memory * (slope - self.swing)
        is_over = self.swing > 0 and drift * self.swing > 0.3 * self.work
        self.held = np.clip(self.held + memory * (8 if is_over else -1), 0, 10)

        length = np.linalg.norm(move) / reach
        is_left_behind = slope < 0 and lead @ lead > 25 * self.far
        self.far += memory * (lead @ lead - self.far)
        self.age += 1
        self.trend += 0.05 * (np.sign(slope) - self.trend)
        self.recent = max(length, 0.9 * self.recent)
        self.usual += min(memory, 0.02) * (length - self.usual)

        self.y = self.y + move + rest
        self.x = self.x + share * (self.y - self.x)
        self.forget(min((1 + self.trend) / 0.3, 1) / (2 if self.recent < 0.4 * self.usual else 1))
        self.forget(not is_left_behind)
        return slope
