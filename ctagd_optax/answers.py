"""Opening the wrappers between a user's `params` and the weights that a state knows about."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ctagd_optax.common import states
from ctagd_optax.common.trees import Tree

FP8_SCALES = "_overwrite_with_gradient"  # Flax keeps these beside the params, and out of Optax.


def answer(opt_state: optax.OptState, params: Tree) -> Tree:
    """`params`, with each leaf as the outermost state that has an answer for it gives it."""
    for _, state in states.outermost(opt_state, _has_answer):
        if isinstance(state, optax.LookaheadState):
            params = _slow_weights(params)
        else:
            buffer, own_answer = _own_answer(state)
            params = changed(params, buffer, states.per_lane(state, own_answer), state)
    return params


def _has_answer(node: Any) -> bool:
    if isinstance(node, optax.contrib.SAMState):
        return node.cache is not None
    is_optaxs = isinstance(node, optax.LookaheadState | optax.contrib.ScheduleFreeState)
    return is_optaxs or states.has("answer")(node)


def _own_answer(state: Any) -> tuple[Tree, Callable[[Any, Tree], Tree]]:
    """A tree like the params that `state` covers, and the function from both to its answer."""
    if isinstance(state, optax.contrib.ScheduleFreeState):
        return state.z, optax.contrib.schedule_free_eval_params
    if isinstance(state, optax.contrib.SAMState):
        return state.cache, _unperturbed
    return state.buffer, type(state).answer


def _unperturbed(state: Any, params: Tree) -> Tree:
    """Between two of SAM's steps, `params` is the adversary's point."""
    return answer(
        state.opt_state, optax.tree.where(state.steps_since_sync > 0, state.cache, params)
    )


def _slow_weights(params: Tree) -> Tree:
    def is_pair(node: Any) -> bool:
        return isinstance(node, optax.LookaheadParams)

    def slow(node: Any) -> Any:
        return optax.LookaheadParams(node.slow, node.slow) if is_pair(node) else node

    return jax.tree.map(slow, params, is_leaf=is_pair)


def changed(params: Tree, buffer: Tree, change: Callable[[Any, Tree], Tree], state: Any) -> Tree:
    """`params`, with the part that `buffer` covers replaced by `change(state, that part)`.

    Leaves are matched by path, since `masked` and `partition` cut out whole subtrees, and NNX
    wraps the state and the params in different classes.
    """
    if isinstance(params, optax.LookaheadParams):
        return params._replace(fast=changed(params.fast, buffer, change, state))
    if has_fp8_scales(params) and not has_fp8_scales(buffer):
        return type(params)({**params, "params": changed(params["params"], buffer, change, state)})
    if _is_flattened(buffer, params):
        vector, unravel = ravel_pytree(params)
        return unravel(change(state, vector).astype(vector.dtype))

    leaves = dict(_by_path(states.unwrapped(params)))
    covered = _by_path(buffer)
    structure: Any = jax.tree.structure(buffer, is_leaf=_is_split)
    part = structure.unflatten([_matching(leaves, path, kept) for path, kept in covered])
    for (path, _), new in zip(covered, structure.flatten_up_to(change(state, part)), strict=True):
        new = new[0] + 1j * new[1] if _is_split(new) else new
        # A copy, which outlives a donated state.
        leaves[path] = jnp.array(new, jnp.result_type(leaves[path]))
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values())


def _matching(leaves: dict[tuple[str, ...], Any], path: tuple[str, ...], kept: Any) -> Any:
    shape = jnp.shape(kept[0] if _is_split(kept) else kept)
    if path not in leaves or jnp.shape(leaves[path]) != shape:
        raise ValueError(
            f"The optimizer state holds a leaf {path} of shape {shape}, which `params` lacks: pass "
            "the tree that `init` was given, and keep `optax.flatten` outside of any mask."
        )
    leaf = jnp.asarray(leaves[path])
    return type(kept)(leaf.real, leaf.imag) if _is_split(kept) else leaf


def has_fp8_scales(tree: Tree) -> bool:
    return hasattr(tree, "keys") and FP8_SCALES in tree


def _is_flattened(buffer: Tree, params: Tree) -> bool:
    """Whether `buffer` is the one vector into which `optax.flatten` has joined `params`."""
    if getattr(buffer, "ndim", None) != 1 or getattr(params, "shape", None) == buffer.shape:
        return False
    return buffer.size == sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(params))


def _is_split(node: Any) -> bool:
    return type(node).__name__ == "SplitRealAndImaginaryArrays"


def _by_path(tree: Tree) -> list[tuple[tuple[str, ...], Any]]:
    return [
        (states.plain_path(path), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_split)
    ]
