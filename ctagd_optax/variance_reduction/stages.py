"""What the next gradient is for."""

import enum
from typing import Any

import jax
import jax.numpy as jnp


class Stage(enum.IntEnum):
    """The values of `diagnostics(opt_state)["stage"]`."""

    DIRECT = 0  # The first of the two gradients that test for noise.
    TEST = 1  # The second.
    SWITCH = 2  # Starts the momentum.
    MOMENTUM = 3
    STORM_START = 4  # Starts STORM's estimate.
    STORM_OPEN = 5  # The first gradient of a pair, at the old point.
    STORM_CLOSE = 6  # The second, at the new point, on the same sample.
    ADAGRAD = 7  # Algorithm 2's second path.
    VALIDATE = 8
    DONE = 9
    STORM_TRIAL = 10  # One of the four with which the default variant tests whether noise cancels.


def is_in(stage: jax.Array, *stages: Stage) -> jax.Array:
    return jnp.any(jnp.stack([stage == int(other) for other in stages]), axis=0)


def first_match(*cases: tuple[jax.Array, Stage], otherwise: Stage) -> jax.Array:
    flags, stages = zip(*cases, strict=True)
    return jnp.select(flags, [jnp.int32(stage) for stage in stages], jnp.int32(otherwise))


def progress(state: Any, stage: jax.Array, is_on_a_path: jax.Array) -> dict[str, jax.Array]:
    """The diagnostics that every full method has."""
    return {
        "gradients": state.samples.gradients,
        "stage": stage,
        "done": is_in(stage, Stage.DONE),
        "is_training_point": is_on_a_path & ~is_in(stage, Stage.DONE),
        "step_length": state.step_length,
        **state.drops.scalars(),
    }


def published_progress(state: Any) -> dict[str, jax.Array]:
    return progress(state, state.stage, ~is_in(state.stage, Stage.VALIDATE)) | {
        "query_drift": state.query.drift,
        **{f"validation_norm_{i}": state.norms[..., i] for i in range(2)},
    }
