"""Errors for bad input, raised when an optimizer is built or traced."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from ctagd_optax.common.trees import Tree

Variant = Literal["practical", "paper"]

INT32_MAX = 2**31 - 1


def number(name: str, value: Any, allowed: str, holds: Callable[[float], bool]) -> None:
    """Raises unless `value` is a real scalar for which `holds` is true.

    Tracers pass unchecked: `optax.inject_hyperparams` and `vmap` build optimizers from them.
    """
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    is_real = isinstance(value, int) or any(
        jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)
    )
    if isinstance(value, bool) or array.ndim or not is_real or not holds(float(array)):
        raise ValueError(f"`{name}` must be {allowed}, got {value!r}.")


def count(name: str, value: Any, minimum: int) -> None:
    allowed = f"a whole number from {minimum} to {INT32_MAX}"
    number(name, value, allowed, lambda x: minimum <= x <= INT32_MAX and x.is_integer())


def static_count(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"`{name}` must be a Python int, but it is traced. Mark it static: `static_argnames` "
            "in `jax.jit`, `static_args` in `optax.inject_hyperparams`."
        )
    count(name, value, minimum)


def positive(name: str, value: Any) -> None:
    number(name, value, "a finite number above 0", lambda x: 0 < x < np.inf)


def non_negative(name: str, value: Any) -> None:
    number(name, value, "a finite number, at least 0", lambda x: 0 <= x < np.inf)


def fraction(name: str, value: Any) -> None:
    number(name, value, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def decay(name: str, value: Any) -> None:
    number(name, value, "a number from 0 to below 1", lambda x: 0 <= x < 1)


def at_most(name: str, value: Any, limit_name: str, limit: Any) -> None:
    if not isinstance(limit, jax.core.Tracer):
        number(name, value, f"at most `{limit_name}` ({limit!r})", lambda x: x <= float(limit))


def optimizer(name: str, value: Any, example: str = "optax.adam(1e-3)") -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise ValueError(
            f"`{name}` must be an Optax transformation such as `{example}`, got {value!r}."
        )


def rate(name: str, value: Any, check: Callable[[str, Any], None] = non_negative) -> None:
    """Accepts any schedule, and a constant that passes `check`."""
    if not callable(value):
        check(name, value)


def option(name: str, value: Any, options: Any) -> None:
    """Raises unless `value` belongs to the `Literal` type `options`."""
    if value not in get_args(options):
        allowed = " or ".join(map(repr, get_args(options)))
        raise ValueError(f"`{name}` must be {allowed}, got {value!r}.")


def real_leaves(name: str, tree: Tree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = jnp.result_type(leaf)
        if jnp.issubdtype(dtype, jnp.floating):
            continue
        mend = (
            "wrap the optimizer in `optax.contrib.split_real_and_imaginary`, and give it the "
            "conjugate of what `jax.grad` returns, `optax.tree.conj(grads)`"
            if jnp.issubdtype(dtype, jnp.complexfloating)
            else "convert it, or leave it out with `optax.masked`"
        )
        raise ValueError(
            f"`{name}{jax.tree_util.keystr(path)}` is {dtype}, but every leaf must be a real "
            f"floating-point array: {mend}."
        )


def update_arguments(updates: Tree, params: Tree, buffer: Tree) -> None:
    """Raises unless `updates` and `params` both fit `buffer`, a tree from the state."""
    if params is None and buffer is not None:
        raise ValueError(
            "This optimizer needs the current `params`, got None: "
            "call `update(updates, state, params)`."
        )
    for name, tree in (("params", params), ("updates", updates)):
        _same_tree(name, tree, buffer)
        real_leaves(name, tree)
        _whole_leaves(name, tree)


def _same_tree(name: str, tree: Tree, buffer: Tree) -> None:
    mend = "pass the tree that `init` was given, or call `init` again"
    given: object = jax.tree.structure(tree)
    expected = jax.tree.structure(buffer)
    if given != expected:
        raise ValueError(
            f"The tree structure of `{name}` differs from the optimizer state's: {mend}.\n"
            f"{name}: {given}\nstate: {expected}"
        )
    pairs = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(buffer), strict=True)
    for (path, leaf), kept in pairs:
        if jnp.shape(leaf) != jnp.shape(kept):
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` has shape {jnp.shape(leaf)}, but the "
                f"optimizer state has {jnp.shape(kept)}: {mend}."
            )


def _whole_leaves(name: str, tree: Tree) -> None:
    """Inside `shard_map`, a norm over a leaf that varies by device would cover one shard."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        kind = jax.typeof(leaf)
        # JAX 0.10 renamed `vma`.
        axes = kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
        if axes:
            raise ValueError(
                f"Inside `shard_map`, `{name}{jax.tree_util.keystr(path)}` differs between the "
                f"devices of {sorted(axes)}, so norms would be taken per shard. Average the "
                "gradients with `jax.lax.pmean`; with sharded params, call `update` under `jit`, "
                "outside `shard_map`."
            )
