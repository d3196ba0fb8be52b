"""Rare work, which is skipped under `vmap` too unless a lane needs it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees


def branch[Value](flag: ArrayLike, change: Callable[[Value], Value], value: Value) -> Value:
    """`change(value)` if `flag` is true, else `value`; always with the dtypes of `value`."""
    is_due, changed = _per_lane(flag, change)
    return jax.lax.cond(is_due, changed, lambda value: value, value)


def in_place[Value](flag: ArrayLike, change: Callable[[Value], Value], value: Value) -> Value:
    """`branch` as a loop of one trip at most, which has no reverse-mode derivative.

    XLA copies the buffers that pass through a `cond`, even when it is not taken, and not these.
    """
    is_due, changed = _per_lane(flag, change)
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.array(False), changed(carry[1])), (is_due, value)
    )[1]


def differentiable[Value](
    flag: ArrayLike, change: Callable[..., Value], value: Value, *operands: Any
) -> Value:
    """`in_place`, but a `branch` under a derivative. `change` must close over no array."""

    def using(control: Any, flag: ArrayLike, value: Value, operands: Any) -> Value:
        return control(flag, lambda value: change(value, *operands), value)

    def tangents(primals: Any, changes: Any) -> Any:
        return jax.jvp(functools.partial(using, branch, primals[0]), primals[1:], changes[1:])

    function = jax.custom_jvp(functools.partial(using, in_place))
    function.defjvp(tangents)
    return function(flag, value, operands)


def in_any_lane(flag: ArrayLike) -> jax.Array:
    """For work that leaves the other lanes as they are, and so needs no copies to choose from."""
    return _lanes(jnp.asarray(flag))[0]


def _per_lane[Value](
    flag: ArrayLike, change: Callable[[Value], Value]
) -> tuple[jax.Array, Callable[[Value], Value]]:
    is_due, in_this_lane = _lanes(jnp.asarray(flag))
    return is_due, lambda value: trees.where(in_this_lane, change(value), value)


@jax.custom_batching.custom_vmap
def _lanes(flag: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to do the work at all, and then whether to keep its result.

    Given a flag per lane, JAX or XLA would do the work on every update.
    """
    return flag, jnp.array(True)


@_lanes.def_vmap
def _(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[Any, tuple[bool, bool]]:
    return (_lanes(flags.any())[0], flags), (False, True)
