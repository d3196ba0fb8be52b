"""How Algorithm 1 divides its budget, and how long its steps are."""

import bisect
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.variance_reduction import constants


def ceil_two_thirds(k: int) -> int:
    """⌈k^(2/3)⌉ in integers, since floats go wrong at perfect cubes."""
    return bisect.bisect_left(range(k + 1), k * k, key=lambda b: b**3)


def phase_lengths(budget: int) -> tuple[int, int]:
    """The paper's n and b."""
    n = bisect.bisect_right(range(budget), budget, key=lambda k: 4 * k + 2 * ceil_two_thirds(k)) - 1
    return n, ceil_two_thirds(n)


class Plan(NamedTuple):
    """Lengths are counted in gradients."""

    practical: bool
    budget: int
    n: int
    first_phase_end: int  # Unless the paper's variant switches.
    samples: int  # b, per candidate.
    handicaps: tuple[float, ...]  # Per candidate, in the order of validation.
    test_threshold: float
    direct_rate: float  # η_D
    momentum_rate: float  # η_S
    momentum_beta: float  # β_S
    storm_rate: float  # η_V
    storm_beta: float  # β_V

    @classmethod
    def paper(cls, budget: int) -> "Plan":
        """Equations 3 to 5."""
        n, b = phase_lengths(budget)
        return cls(
            practical=False,
            budget=budget,
            n=n,
            first_phase_end=2 * n,
            samples=b,
            handicaps=(1, 1),
            test_threshold=n ** (-1 / 2),
            direct_rate=n ** (-1 / 2),
            momentum_rate=n ** (-3 / 4),
            momentum_beta=n ** (-1 / 2),
            storm_rate=n ** (-2 / 3),
            storm_beta=n ** (-2 / 3),
        )

    def made_practical(self) -> "Plan":
        longest = 2 * self.direct_rate  # Binds for small budgets only.
        return self._replace(
            practical=True,
            first_phase_end=2 * (3 * self.n // 2),
            samples=-(-self.samples // 4),
            handicaps=(1, constants.RESERVOIR_HANDICAP, constants.RESERVOIR_HANDICAP),
            test_threshold=constants.SMALL_GRADIENT * self.test_threshold,
            momentum_rate=min(constants.MOMENTUM_STEP_FACTOR * self.momentum_rate, longest),
            momentum_beta=min(constants.BETA_FACTOR * self.momentum_beta, 1),
            storm_rate=min(constants.STORM_STEP_FACTOR * self.storm_rate, longest),
            storm_beta=min(constants.BETA_FACTOR * self.storm_beta, 1),
        )

    @property
    def validation(self) -> int:
        return self.samples * len(self.handicaps)

    def first_phase_end_after_switch(self, used: jax.Array) -> jax.Array | int:
        """The paper runs n rounds, which cost less from here on. We run on to the same gradient."""
        return self.first_phase_end if self.practical else self.n + used // 2 + 1

    def second_phase_end(self, first_phase_end: jax.Array) -> jax.Array | int:
        if self.practical:
            return self.budget - self.validation
        return first_phase_end + (2 * self.n - 1)

    def decay(self, used: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """The factor on the steps: in the practical variant it falls to 0 over the second phase."""
        if not self.practical:
            return jnp.ones((), dtype)
        end = self.budget - self.validation
        left = jnp.maximum(end - used, 0).astype(dtype) + 1
        return jnp.minimum(left / max(end - self.first_phase_end, 1), 1)
