"""Conditional work that is skipped under `vmap` too, and that XLA does in place."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Value = TypeVar("Value")


class InOrder:
    """Runs the conditional steps of one update, each after the one before.

    A step is a `while_loop` of at most one trip. Unlike a `cond`, it is skipped under `vmap`
    when no lane needs it, and it changes its value in place. XLA copies a buffer unless it can
    prove that all reads come before the overwrite, so each step's flag depends on the end of
    the previous step. Within one step, a buffer that is overwritten may feed only itself.
    """

    def __init__(self) -> None:
        self.finished = jnp.array(True)  # Always true, but XLA must wait to learn so.

    def when(self, flag: ArrayLike, change: Callable[[Value], Value], value: Value) -> Value:
        """`change(value)` if `flag` is true, else `value`; always with the dtypes of `value`."""
        in_any_lane, in_this_lane = _lanes(self.finished & flag)

        def keep(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(in_this_lane, jnp.asarray(new, old.dtype), old)

        def trip(carry: tuple[jax.Array, Value]) -> tuple[jax.Array, Value]:
            return jnp.array(False), jax.tree.map(keep, change(carry[1]), carry[1])

        due, value = jax.lax.while_loop(lambda carry: carry[0], trip, (in_any_lane, value))
        self.finished = ~due
        return value


def when(flag: ArrayLike, change: Callable[[Value], Value], value: Value) -> Value:
    """One conditional step that needs no ordering."""
    return InOrder().when(flag, change, value)


@jax.custom_batching.custom_vmap
def _lanes(flag: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to run a step at all, and then whether to keep its result.

    A loop with a flag per lane would hide that it makes one trip at most, and XLA would hoist its
    work out, into every update.
    """
    return flag, jnp.array(True)


@_lanes.def_vmap
def _(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[Any, tuple[bool, bool]]:
    return (_lanes(flags.any())[0], flags), (False, True)
