"""Where an update stands in its epoch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import trees


class Clock(NamedTuple):
    updates: jax.Array  # Schedules are read here.
    step_in_epoch: jax.Array  # t of the next update.
    epoch: jax.Array  # Epochs finished.

    @classmethod
    def start(cls) -> "Clock":
        return cls(*(trees.new_count() for _ in cls._fields))

    def is_last(self, steps_per_epoch: ArrayLike, end_of_epoch: ArrayLike) -> jax.Array:
        """Whether the next update ends the epoch."""
        if jnp.ndim(end_of_epoch):
            raise ValueError(
                f"`end_of_epoch` must be a scalar flag, got shape {jnp.shape(end_of_epoch)}."
            )
        is_full = self.step_in_epoch >= jnp.asarray(steps_per_epoch, jnp.int32) - 1
        return is_full | jnp.asarray(end_of_epoch, bool)

    def tick(self, is_last: jax.Array) -> "Clock":
        """A dropped gradient takes its turn too, so that epochs stay aligned with the loader."""
        return Clock(
            updates=optax.safe_increment(self.updates),
            step_in_epoch=jnp.where(is_last, 0, self.step_in_epoch + 1),
            epoch=trees.count_if(is_last, self.epoch),
        )

    def scalars(self) -> dict[str, jax.Array]:
        return {"epoch": self.epoch, "step_in_epoch": self.step_in_epoch}
