"""What the next gradient is for."""

import enum

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Stage(enum.IntEnum):
    """The values of `diagnostics(opt_state)["stage"]`."""

    DIRECT = 0  # The first of the two gradients that test for noise.
    TEST = 1  # The second.
    SWITCH = 2  # Starts the momentum.
    MOMENTUM = 3
    STORM_START = 4  # Starts STORM's estimate.
    STORM_OPEN = 5  # The first gradient of a pair, at the old point.
    STORM_CLOSE = 6  # The second, at the new point, on the same sample.
    ADAGRAD = 7
    VALIDATE = 8
    DONE = 9


def is_in(stage: jax.Array, *stages: Stage) -> jax.Array:
    return jnp.any(jnp.stack([stage == int(other) for other in stages]), axis=0)


def first_match(
    *cases: tuple[jax.Array, Stage | ArrayLike], otherwise: Stage | ArrayLike
) -> jax.Array:
    """The stage of the first case whose flag is true."""
    result = jnp.asarray(otherwise, jnp.int32)
    for flag, stage in reversed(cases):
        result = jnp.where(flag, jnp.asarray(stage, jnp.int32), result)
    return result


def stage_diagnostics(stage: jax.Array) -> dict[str, jax.Array]:
    return {
        "stage": stage,
        "done": is_in(stage, Stage.DONE),
        "is_training_point": ~is_in(stage, Stage.VALIDATE, Stage.DONE),
    }
