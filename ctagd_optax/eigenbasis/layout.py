"""Seeing a tree of arrays as stacks of matrices, one stack for all the leaves of a shape."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import checks, trees
from ctagd_optax.common.trees import Tree

StackedAxes = Tree | Callable[[Tree], Tree]


class Group(NamedTuple):
    """Leaves that are alike, and so are worked on together."""

    shape: tuple[int, ...]
    stacked_axes: int
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.dtype}_{'x'.join(map(str, self.shape))}_{self.stacked_axes}"

    @property
    def layers(self) -> int:
        return math.prod(self.shape[: self.stacked_axes])

    @property
    def matrix(self) -> tuple[int, int]:
        """The most nearly square way to cut a layer's axes in two. A vector is one column."""
        axes = self.shape[self.stacked_axes :]
        cuts = [(math.prod(axes[:i]), math.prod(axes[i:])) for i in range(len(axes), -1, -1)]
        rows, columns = min(cuts, key=max)
        return rows, columns


class Layout(NamedTuple):
    groups: tuple[tuple[Group, tuple[int, ...]], ...]  # Each with the places of its leaves.

    @classmethod
    def of(cls, params: Tree, stacked_axes: StackedAxes) -> "Layout":
        members = collections.defaultdict(list)
        leaves = zip(jax.tree.leaves(params), _named_axes(params, stacked_axes), strict=True)
        for place, (leaf, named) in enumerate(leaves):
            shape = tuple(jnp.shape(leaf))
            # One number may stand for a whole subtree, scalars included.
            axes = _guessed_axes(shape) if named is None else min(named, len(shape))
            if math.prod(shape):
                members[Group(shape, axes, trees.wide_dtype(leaf).name)].append(place)
        return cls(tuple((group, tuple(places)) for group, places in members.items()))

    def stack(self, tree: Tree) -> dict[str, jax.Array]:
        """By each group's name, an array of matrices."""
        leaves = jax.tree.leaves(trees.widen(tree))
        return {
            group.name: jnp.concatenate([leaves[i].reshape(-1, *group.matrix) for i in places])
            for group, places in self.groups
        }

    def unstack(self, stacks: Mapping[str, jax.Array], like: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(trees.widen(like))
        for group, places in self.groups:
            for place, part in zip(places, jnp.split(stacks[group.name], len(places)), strict=True):
                leaves[place] = part.reshape(group.shape)
        return jax.tree.unflatten(structure, leaves)


def _guessed_axes(shape: tuple[int, ...]) -> int:
    """1 if the shape looks like that of layers stacked by `scan`, else 0."""

    def is_attention(first: int, second: int, third: int) -> bool:
        return first == second * third or first * second == third

    if len(shape) == 3:
        return int(shape[0] < min(shape[1:]) and not is_attention(*shape))
    return int(len(shape) == 4 and shape[0] < shape[1] and is_attention(*shape[1:]))


def _named_axes(params: Tree, stacked_axes: StackedAxes) -> list[int | None]:
    """One entry per leaf, from a prefix of the tree."""
    if not jax.tree.leaves(params):
        return []
    prefix = stacked_axes(params) if callable(stacked_axes) else stacked_axes
    structure: Any
    named, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(f"`stacked_axes` must be a prefix of `params`: {error}") from error
    check_stacked_axes(named)
    return [
        None if axes is None else int(axes)
        for axes, subtree in zip(named, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def check_stacked_axes(stacked_axes: StackedAxes) -> None:
    if not callable(stacked_axes):
        for axes in jax.tree.leaves(stacked_axes):
            checks.static_count("stacked_axes", axes, minimum=0)
