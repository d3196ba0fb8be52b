"""What each axis of a leaf is, as a string with a letter per axis.

`s` counts stacked layers or experts, `R` is of the matrix's rows and `C` of its columns. A side in
lower case has no basis, and a leaf with no columns is a vector, whose entries are tuned one by one.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.common import checks, states
from ctagd_optax.common.trees import Tree

type PerLeaf = Tree | Callable[[Tree], Tree]  # A prefix of the params, or a function to one.
type Shape = tuple[int, ...]

WINDOW = 7  # An axis no longer than this may be a convolution's window.
VECTOR = r"(.*[/_])?(bias|scale)|(.*/)?([^/]*norm|ln)[\d_f]*/weight"
ATTENTION_IN = r"(.*/)?w?(query|key|value|q|k|v)(_proj)?(/kernel)?"
ATTENTION_OUT = r"(.*/)?w?(out|o)(_proj)?(/kernel)?"
CONVOLUTION = r".*conv[^/]*(/\d+)?(/[^/]*)?"


def leaf_axes(params: Tree, *, stacked_axes: PerLeaf = None, axes: PerLeaf = None) -> Tree:
    """How eigentune splits each leaf into matrices, as a tree of strings with a letter per axis.

    `s` counts stacked layers or experts, `R` is of the rows and `C` of the columns. A side in lower
    case has no basis. The result, edited or not, can be given to `eigentune` as `axes`.

    Args:
        params: The model's, or their shapes.
        stacked_axes: As given to `eigentune`.
        axes: As given to `eigentune`.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> co.leaf_axes({"embed": jnp.ones((5000, 64)), "query": jnp.ones((6, 64, 4, 16))})
        {'embed': 'rC', 'query': 'sRCC'}
    """
    leaves, structure = jax.tree.flatten_with_path(params)
    shapes = {name_of(path): jnp.shape(leaf) for path, leaf in leaves}
    if len(shapes) < len(leaves):
        raise ValueError("Two leaves of `params` have one path, once its keys are joined by '/'.")
    counts = _per_leaf("stacked_axes", stacked_axes, params)
    check_stacked_axes(counts)
    letters = [
        _guessed(name, shapes, count) if named is None else _checked(named, name, shapes[name])
        for name, count, named in zip(shapes, counts, _per_leaf("axes", axes, params), strict=True)
    ]
    return jax.tree.unflatten(structure, letters)


def name_of(path: tuple[Any, ...]) -> str:
    return "/".join(states.plain_path(path))


def check_stacked_axes(stacked_axes: PerLeaf) -> None:
    if not _is_function(stacked_axes):
        for count in jax.tree.leaves(stacked_axes):
            checks.static_count("stacked_axes", count, minimum=0)


def _guessed(name: str, shapes: Mapping[str, Shape], count: int | None) -> str:
    """A layer's axes are cut in two where that is most nearly square."""
    shape = shapes[name]
    if re.fullmatch(VECTOR, name.lower()):
        return "r" * len(shape)
    # One number may stand for a whole subtree, scalars included.
    count = _stacked(name, shapes) if count is None else min(int(count), len(shape))
    layer = shape[count:]
    cut = min(range(len(layer), -1, -1), key=lambda i: max(map(math.prod, (layer[:i], layer[i:]))))
    rows, columns = math.prod(layer[:cut]), math.prod(layer[cut:])
    if min(rows, columns) <= 1:
        return "r" * len(shape)
    row, column = "Rr"[_is_table(rows, columns)], "Cc"[_is_table(columns, rows)]
    return "s" * count + row * cut + column * (len(layer) - cut)


def _is_table(length: int, other: int) -> bool:
    """As a vocabulary is, or LoRA's long side."""
    return length > min(30_000, max(1024, 12 * other))


def _stacked(name: str, shapes: Mapping[str, Shape]) -> int:
    """How many leading axes count layers: by the layer's bias, else by its name and its shape."""
    shape, bias = shapes[name], shapes.get(re.sub(r"(kernel|weight)$", "bias", name), ())
    if len(shape) < 3:
        return 0
    if name.endswith("weight") and bias:  # Equinox's: (out, in, *window) and (out, *ones).
        return max((i for i, length in enumerate(bias) if length > 1), default=0)
    if name.endswith("kernel"):  # Flax's: (*in, *out) and (*out).
        for count in reversed(range(len(bias))):
            if bias == shape[:count] + shape[count - len(bias) :]:
                return count
    return _stacked_without_bias(name.lower(), shape)


def _stacked_without_bias(name: str, shape: Shape) -> int:
    *leading, first, second, third = shape
    is_in, is_out = re.fullmatch(ATTENTION_IN, name), re.fullmatch(ATTENTION_OUT, name)
    is_in_a_layer = name.endswith(("/kernel", "/weight"))  # So its name would say "attention".
    if re.fullmatch(CONVOLUTION, name):
        window = (shape[2:] if name.endswith("weight") else shape[:-2])[:2]
        return int(len(set(window)) == 2 and 1 not in window)  # Then one is no window's.
    if first > max(second, third) or (
        is_in and second == 1
    ):  # (width, heads, head's width), or Equinox's convolution.
        if is_in or third > WINDOW:
            return len(leading) + (not is_in and is_in_a_layer and first != second * third)
        return max(len(leading) - (second == third), 0)
    if (first == 1 or second < third) if is_out else first * second == third and not is_in_a_layer:
        return len(leading)  # (heads, head's width, width).
    window = (*leading[-1:], first)
    if leading and max(window) <= WINDOW and min(window) in (1, max(window)):
        return 0 if "expert" not in name else len(leading) + 1
    return len(leading) + 1 if first <= min(second, third) or is_in_a_layer * second > WINDOW else 0


def _checked(letters: Any, name: str, shape: Shape) -> str:
    if not (
        isinstance(letters, str)
        and len(letters) == len(shape)
        and any(set(letters) <= {"s", row, column} for row in "Rr" for column in "Cc")
    ):
        raise ValueError(
            f"`axes` must be a letter for each of the {len(shape)} axes of {name!r}: 's' for a "
            f"stack, 'R' or 'r' for rows, and 'C' or 'c' for columns. Got {letters!r}."
        )
    return letters if {"r", "c"} <= set(letters.lower()) else "r" * len(shape)


def _is_function(value: PerLeaf) -> bool:
    """An Equinox module can be called too, but is a tree."""
    return callable(value) and jax.tree_util.treedef_is_leaf(jax.tree.structure(value))


def _per_leaf(argument: str, value: PerLeaf, params: Tree) -> list[Any]:
    if not jax.tree.leaves(params):
        return []
    prefix = value(params) if _is_function(value) else value
    structure: Any
    named, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(f"`{argument}` must be a prefix of `params`: {error}") from error
    return [x for x, tree in zip(named, subtrees, strict=True) for _ in jax.tree.leaves(tree)]
