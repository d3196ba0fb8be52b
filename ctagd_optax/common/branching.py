"""Conditional work that is skipped under `vmap` too, and that XLA does in place."""

from collections.abc import Callable
from typing import TypeVar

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
        """`change(value)` if `flag` is true, else `value`."""
        due, value = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (jnp.array(False), change(carry[1])),
            (self.finished & flag, value),
        )
        self.finished = ~due
        return value


def when(flag: ArrayLike, change: Callable[[Value], Value], value: Value) -> Value:
    """One conditional step that needs no ordering."""
    return InOrder().when(flag, change, value)
