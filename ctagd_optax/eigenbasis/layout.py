"""Seeing a tree of arrays as stacks of tall matrices, one stack for all those of a size."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis.axes import name_of

SMALL_MATRIX = 2**10  # Fewer entries are not worth rounding to bfloat16.


class Group(NamedTuple):
    """Matrices that are worked on together."""

    rows: int
    columns: int
    bases: tuple[bool, bool]
    wide: str  # The dtype of sums.

    @property
    def name(self) -> str:
        rows, columns = "rR"[self.bases[0]], "cC"[self.bases[1]]
        return f"{self.wide}_{rows}{self.rows}_{columns}{self.columns}"

    @property
    def narrow(self) -> str:
        """The dtype of the bases, and of what they multiply."""
        is_large = any(self.bases) and self.rows * self.columns >= SMALL_MATRIX
        return "bfloat16" if is_large and self.wide == "float32" else self.wide


class Form(NamedTuple):
    """A leaf's dtype, and each axis's letter and length, as in `{"float32_R16_C8": None}`.

    It holds no array. As a key it is static under `jit`, and a restore by name checks it.
    """

    key: dict[str, None]

    @classmethod
    def of(cls, array: jax.Array, letters: str) -> "Form":
        axes = map("{}{}".format, letters, jnp.shape(array))
        return cls({"_".join([trees.wide_dtype(array).name, *axes]): None})

    @staticmethod
    def each(change: Callable[["Leaf"], Any], forms: Tree) -> Tree:
        def changed(path: Any, form: Form) -> Any:
            wide, *axes = next(iter(form.key)).split("_")
            letters, shape = "".join(x[0] for x in axes), tuple(int(x[1:]) for x in axes)
            return change(Leaf(name_of(path), letters, shape, wide))

        return jax.tree.map_with_path(changed, forms, is_leaf=lambda node: isinstance(node, Form))


class Leaf(NamedTuple):
    name: str
    letters: str
    shape: tuple[int, ...]
    wide: str

    @property
    def sides(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes of the longer side, which counts as the rows, and those of the other."""
        rows, columns = self._axes("r"), self._axes("c")
        return (
            (columns, rows)
            if rows and self._length(columns) > self._length(rows)
            else (rows, columns)
        )

    @property
    def group(self) -> Group:
        rows, columns = (any(self.letters[i].isupper() for i in side) for side in self.sides)
        return Group(*map(self._length, self.sides), (rows, columns), self.wide)  # type: ignore

    @property
    def layers(self) -> int:
        return self._length(self._axes("s"))

    def as_matrices(self, array: jax.Array) -> jax.Array:
        return array.transpose(self._order).reshape(-1, *self.group[:2])

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        order, shape = self._order, self.shape
        back = sorted(range(len(order)), key=order.__getitem__)
        return matrices.reshape([shape[i] for i in order]).transpose(back)

    @property
    def _order(self) -> tuple[int, ...]:
        return sum(self.sides, self._axes("s"))

    def _axes(self, letter: str) -> tuple[int, ...]:
        return tuple(i for i, each in enumerate(self.letters.lower()) if each == letter)

    def _length(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[i] for i in axes)


class Layout(NamedTuple):
    leaves: tuple[Leaf, ...]  # In the tree's order.

    @classmethod
    def of(cls, forms: Tree) -> "Layout":
        leaves: list[Leaf] = []
        Form.each(leaves.append, forms)
        return cls(tuple(leaves))

    @property
    def groups(self) -> dict[Group, list[Leaf]]:
        """A stack is in the order of its leaves' names, which outlasts the order of fields."""
        members = collections.defaultdict(list)
        for leaf in sorted(self.leaves):
            if math.prod(leaf.shape):
                members[leaf.group].append(leaf)
        return members

    def by_name(self, tree: Tree, is_leaf: Any = None) -> dict[str, jax.Array]:
        names = (leaf.name for leaf in self.leaves)
        return dict(zip(names, jax.tree.leaves(tree, is_leaf), strict=True))

    def as_tree(self, arrays: Mapping[str, jax.Array], like: Tree) -> Tree:
        """The empty leaves are those of `like`."""
        return jax.tree.unflatten(
            jax.tree.structure(like), (self.by_name(like) | dict(arrays)).values()
        )


def stack(leaves: Sequence[Leaf], arrays: Mapping[str, jax.Array]) -> jax.Array:
    narrow = leaves[0].group.narrow
    return jnp.concatenate([leaf.as_matrices(arrays[leaf.name]).astype(narrow) for leaf in leaves])


def unstack(leaves: Sequence[Leaf], matrices: jax.Array) -> dict[str, jax.Array]:
    parts = jax.lax.split(matrices, [leaf.layers for leaf in leaves])
    return {leaf.name: leaf.from_matrices(part) for leaf, part in zip(leaves, parts, strict=True)}
