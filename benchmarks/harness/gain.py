"""How many times less a method spends than a baseline, to reach the baseline's best score."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

type Result = Mapping[str, Any]  # As `tuning.tested` makes it.


class Gain(NamedTuple):
    factors: np.ndarray  # Per seed.
    bounds: frozenset[str]  # "over" or "under", if a target lay outside of the runs that were made.

    @classmethod
    def mean(cls, gains: Sequence["Gain"]) -> "Gain":
        bounds = frozenset().union(*(each.bounds for each in gains))
        return cls(stats.gmean([each.factors for each in gains]), bounds)

    def __str__(self) -> str:
        """The geometric mean over the seeds, and its 95% interval by Student's t."""
        logs = np.log(self.factors)
        if self.bounds:
            bound = "about" if len(self.bounds) > 1 else min(self.bounds)
            return f"{bound} {np.exp(logs.mean()):.2f}×"
        spread = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) * np.array([0, -1, 1])
        return "{:.2f}× ({:.2f}–{:.2f})".format(*np.exp(logs.mean() + spread))


def best_so_far(result: Result) -> np.ndarray:
    return np.minimum.accumulate(np.nan_to_num(np.array(result["test"], float), nan=np.inf), axis=1)


def gain(
    ours: Result,
    theirs: Result,
    our_cost: Callable[[Any], Any] = float,
    their_cost: Callable[[Any], Any] = float,
) -> Gain:
    """Seed by seed, with our steps interpolated in their logarithm. A cost is of so many steps."""
    factors, bounds = [], set()
    for scores, baseline in zip(best_so_far(ours), best_so_far(theirs), strict=True):
        target = baseline[-1]
        place = int(np.sum(scores > target))
        pair = slice(max(place - 1, 0), place + 1)
        needed = np.exp(np.interp(-target, -scores[pair], np.log(ours["steps"][pair])))
        bounds |= {"over"} if not place else {"under"} if place == len(scores) else set()
        factors.append(their_cost(theirs["steps"][baseline.argmin()]) / our_cost(needed))
    return Gain(np.array(factors), frozenset(bounds))


def score(result: Result, digits: str = ".3f") -> str:
    """The mean and the standard deviation over the seeds."""
    best = best_so_far(result)[:, -1]
    return f"{best.mean():{digits}} ± {best.std(ddof=1):{digits}}"
