"""Finding states inside Optax wrappers and Flax containers, by what they can do.

A state of ours is a `NamedTuple` with a method `diagnostics()`. It may also have:

- `buffer`, a tree with the shapes of the params that it covers,
  with `answer(params)` or `curvature(params)`;
- `samples`, if it asks for particular ones;
- `is_done`, if it stops.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import Tree


class Found(NamedTuple):
    group: str  # The labels of the partitions and named chains around the state.
    state: Any


def is_record(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def has(name: str) -> Callable[[Any], bool]:
    """Tells whether a node is a state of ours with this attribute."""
    return lambda node: (
        is_record(node) and all(hasattr(type(node), x) for x in (name, "diagnostics"))
    )


def outermost(tree: Tree, is_wanted: Callable[[Any], bool]) -> list[Found]:
    return [
        Found("/".join(str(k.key) for k in path if isinstance(k, jax.tree_util.DictKey)), node)
        for path, node in jax.tree.leaves_with_path(unwrapped(tree), is_leaf=is_wanted)
        if is_wanted(node)
    ]


def find(tree: Tree, is_wanted: Callable[[Any], bool]) -> list[Found]:
    """Every wanted state, a base's before its wrapper's, with plain arrays as leaves."""
    found = []
    for outer in outermost(tree, is_wanted):
        for group, state in find(tuple(outer.state), is_wanted):
            found.append(Found(f"{outer.group}/{group}".strip("/"), state))
        found.append(outer)
    return found


def with_field(tree: Tree, name: str, value: Any) -> Tree:
    """Sets this field in every state of ours that has it."""

    def change(node: Any) -> Any:
        if not has(name)(node):
            return node
        return node._make(with_field(tuple(node), name, value))._replace(**{name: value})

    return jax.tree.map(change, tree, is_leaf=has(name))


def unwrapped(tree: Tree) -> Tree:
    """Replaces NNX variables by what they hold, without importing Flax."""

    def is_variable(node: Any) -> bool:
        return hasattr(type(node), "get_metadata")

    def content(node: Any) -> Any:
        if not is_variable(node):
            return node
        (value,) = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return unwrapped(value)

    return jax.tree.map(content, tree, is_leaf=is_variable)


def per_lane(state: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, mapped over the axes that `pmap` or `vmap` has put in front of `state`."""
    for _ in range(min((jnp.ndim(leaf) for leaf in jax.tree.leaves(state)), default=0)):
        function = jax.vmap(function)
    return function


def plain_path(path: tuple[Any, ...]) -> tuple[str, ...]:
    """Less the attribute `value` of Flax's boxes, which come and go."""
    is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path[: len(path) - is_boxed])
