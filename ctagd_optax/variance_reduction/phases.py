"""How the default variants divide their gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.checks import INT32_MAX

SHORTEST = 28
DECAYING = 0.25  # The share of a budget over which the steps fall.


class Phase(NamedTuple):
    """A stretch of the path, and then `samples` gradients at each of its two candidates.

    A momentum phase lengthens the run by a half, and a STORM phase by an eighth.
    """

    is_storm: jax.Array
    path_end: jax.Array  # In gradients since the start of the run.
    samples: jax.Array

    @classmethod
    def after(cls, used: jax.Array, is_storm: jax.Array, budget: int | None) -> "Phase":
        end = INT32_MAX if budget is None else budget
        length = jnp.where(
            is_storm, jnp.maximum(used // 8, SHORTEST // 2), jnp.maximum(used // 2, SHORTEST)
        )
        samples = 3 + (
            (used.astype(jnp.float32) + length.astype(jnp.float32)) ** (2 / 3) / 48
        ).astype(jnp.int32)
        samples = jnp.clip(samples, 1, jnp.maximum((end - used) // 8, 1))
        room = end - used - 2 * samples
        is_last = room - length < length // 4 + 2 * samples + 4
        return cls(jnp.asarray(is_storm, bool), used + jnp.where(is_last, room, length), samples)

    @classmethod
    def start(cls, budget: int | None) -> "Phase":
        return cls.after(trees.new_count(), jnp.array(False), budget)

    def fits(self, budget: int | None) -> jax.Array:
        return self.path_end <= (INT32_MAX if budget is None else budget) - 2 * self.samples

    def visits(self, used: jax.Array) -> list[jax.Array]:
        """Whether it is time for the average, for the random iterate, and to go on."""
        return [used - self.path_end == i * self.samples for i in range(3)]


def decay(used: jax.Array, budget: int | None, dtype: jnp.dtype) -> jax.Array:
    """With a budget, the steps fall linearly to 0 at its end."""
    if budget is None:
        return jnp.ones((), dtype)
    return jnp.clip((budget - used).astype(dtype) / (DECAYING * budget), 0, 1)
