"""Eigentune's state in format 3, and what it becomes."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctagd_optax.common import states, trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis import placement
from ctagd_optax.eigenbasis.factors import Factors
from ctagd_optax.eigenbasis.layout import Form, Layout, Leaf
from ctagd_optax.eigenbasis.means import Means
from ctagd_optax.eigenbasis.products import TINY
from ctagd_optax.eigenbasis.regression import Fit, probe
from ctagd_optax.eigenbasis.scales import Scales
from ctagd_optax.eigenbasis.sides import Side
from ctagd_optax.eigenbasis.state import EigentuneState
from ctagd_optax.upgrade.blanks import blank

type Shape = tuple[int, ...]

OldState = collections.namedtuple("OldState", "updates drops fast slow centroid factors members")
OldFactors = collections.namedtuple("OldFactors", "rows columns level unit")
OldSide = collections.namedtuple("OldSide", "size covariance variance basis moment sketch")
PICKLED = {
    "eigenbasis.step.EigentuneState": OldState,
    "eigenbasis.factors.Factors": OldFactors,
    "eigenbasis.sides.Side": OldSide,
}


def templates(target: Tree) -> Iterator[Tree]:
    """The old layout depends on how many axes were stacked, which `target` does not always tell."""
    if not any(map(is_eigentune, jax.tree.leaves(target, is_eigentune))):
        yield target
        return
    for stacked in (_guessed, _as_named, *(lambda *_, n=n: n for n in range(3)), None):

        def convert(node: Any, stacked: Any = stacked) -> Any:
            return _template(node, stacked) if is_eigentune(node) else node

        yield jax.tree.map(convert, target, is_leaf=is_eigentune)


def is_eigentune(node: Any) -> bool:
    return isinstance(node, EigentuneState)


def _filled(layout: Layout) -> list[Leaf]:
    return [leaf for leaf in layout.leaves if math.prod(leaf.shape)]


def _guessed(leaf: Leaf, _: Layout) -> int:
    shape = leaf.shape

    def is_attention(first: int, second: int, third: int) -> bool:
        return first == second * third or first * second == third

    if len(shape) == 3:
        return int(shape[0] < min(shape[1:]) and not is_attention(*shape))
    return int(len(shape) == 4 and shape[0] < shape[1] and is_attention(*shape[1:]))


def _as_named(leaf: Leaf, layout: Layout) -> int:
    """A vector's letters show no stack, so it follows the matrix with the nearest path."""
    matrices = [other for other in layout.leaves if other.sides[1]] or [leaf]

    def nearness(other: Leaf) -> tuple[bool, ...]:
        return other == leaf, *map(str.__eq__, other.name, leaf.name)

    return max(matrices, key=nearness).letters.count("s")


def _name(leaf: Leaf, stacked: int) -> str:
    return f"{leaf.wide}_{'x'.join(map(str, leaf.shape))}_{stacked}"


def _matrix(layer: Shape) -> Shape:
    cuts = [(math.prod(layer[:i]), math.prod(layer[i:])) for i in range(len(layer), -1, -1)]
    return min(cuts, key=max)


def _template(fresh: EigentuneState, stacked: Callable[[Leaf, Layout], int] | None) -> OldState:
    """With no `stacked`, a leaf stands for the factors, and Flax restores them as dictionaries."""
    layout, groups = Layout.of(fresh.forms), collections.defaultdict(list)
    for leaf in _filled(layout) if stacked else ():
        count = min(stacked(leaf, layout), len(leaf.shape))  # type: ignore[misc]
        groups[_name(leaf, count)].append((leaf, count))

    def factors(members: list[tuple[Leaf, int]]) -> OldFactors:
        leaf, count = members[0]
        rows, columns = _matrix(leaf.shape[count:])

        def array(*shape: int) -> Any:
            layers = len(members) * math.prod(leaf.shape[:count])
            return blank(fresh.updates, (layers, *shape), leaf.wide)

        def side(length: int, other: int) -> OldSide:
            vectors = [array(length) for _ in range(3)]
            if length > min(30_000, max(1024, 12 * other)) or min(length, other) == 1:
                return OldSide._make([*vectors, None, None, None])
            leading = min(max(other, 32), 1024)
            rank = length if length <= 2 * leading else leading
            sketch = array(length, rank) if rank < length else None
            return OldSide._make([*vectors, array(length, rank), array(rank, rank), sketch])

        return OldFactors(side(rows, columns), side(columns, rows), array(), array())

    def buffer() -> Tree:
        return Form.each(lambda leaf: blank(fresh.updates, leaf.shape, leaf.wide), fresh.forms)

    stacks = {name: factors(x) for name, x in groups.items()}
    members = {name: blank(fresh.updates, (len(x),), jnp.int32) for name, x in groups.items()}
    updates, drops = jax.tree.map(lambda leaf: leaf, fresh[:2])
    stacks, members = (x or blank(updates, (), jnp.int32) for x in (stacks, members))
    return OldState(updates, drops, buffer(), buffer(), buffer(), stacks, members)


def upgraded(fresh: EigentuneState, old: Any) -> EigentuneState:
    old, layout = placement.unboxed(old), Layout.of(fresh.forms)
    homes: dict[int, Any] = {}  # Per place, its old group and its position there.
    for name, members in old.members.items() if layout.groups else ():
        first_lane = np.asarray(members).reshape(-1, members.shape[-1])[0]
        homes |= {int(place): (name, i, len(first_lane)) for i, place in enumerate(first_lane)}
    by_name = {leaf.name: homes[layout.leaves.index(leaf)] for leaf in _filled(layout)}

    convert = states.per_lane(old, lambda old: _converted(old, fresh.forms, by_name))
    plain = placement.unboxed(fresh)
    with jax.set_mesh(mesh) if (mesh := _mesh(plain)) else contextlib.nullcontext():
        new = jax.jit(lambda old: placement.sharded_like(plain, convert, old))(old)

    def placed(array: jax.Array, like: Any) -> jax.Array:
        return jax.device_put(array.astype(like.dtype), like.sharding if _mesh(like) else None)

    return placement.boxed_like(jax.tree.map(placed, new, plain), fresh)


def _mesh(tree: Tree) -> Any:
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), None)


def _converted(old: Any, forms: Tree, homes: Mapping[str, Any]) -> EigentuneState:
    layout, own = Layout.of(forms), {}
    means = [layout.by_name(tree) for tree in (old.fast, old.slow, old.centroid)]
    for leaf in _filled(layout):
        name, position, count = homes[leaf.name]
        stack = _record(OldFactors, old.factors[name])
        stack = OldFactors(*(_record(OldSide, side) for side in stack[:2]), *stack[2:])
        factors = jax.tree.map(lambda x, i=position, n=count: jnp.split(x, n)[i], stack)
        own[leaf.name] = _leaf(leaf, factors, *(each[leaf.name] for each in means))
    stacks = {
        group.name: jax.tree.map(lambda *x: jnp.concatenate(x), *(own[x.name] for x in leaves))
        for group, leaves in layout.groups.items()
    }
    return EigentuneState.joined(old.updates, old.drops, forms, stacks)


def _leaf(leaf: Leaf, old: OldFactors, *means: jax.Array) -> tuple[Means, Factors]:
    """Its part of its group's stacks. The old means were in old `unit`s."""
    largest = old.unit.max() + TINY
    sizes = jax.vmap(_entry_sizes)(old)
    units = jnp.broadcast_to((old.unit / largest)[:, None, None], sizes.shape)
    sizes, units, fast, slow, centroid = (
        leaf.as_matrices(x.reshape(leaf.shape)) for x in (sizes, units, *means)
    )
    scales = Scales.of(units * sizes)
    rows, columns = scales.divisors(leaf.group, 1e-9)
    sizes, fast, slow = (x * (units / rows / columns) for x in (sizes, fast, slow))
    factors = jax.vmap(functools.partial(_factors, leaf))(
        _aligned(leaf, old), sizes, centroid, slow
    )
    return Means(trees.scale(largest, scales), fast, slow), factors


def _record(kind: Any, fields: Any) -> Any:
    return kind(*map(fields.get, kind._fields)) if isinstance(fields, Mapping) else fields


def _entry_sizes(old: OldFactors) -> jax.Array:
    """The gradient's RMS at each entry, in the old unit."""

    def diagonal(side: OldSide) -> jax.Array:
        return jnp.maximum(Side(None, basis=side.basis).diagonal(side.size), 0)  # type: ignore[arg-type]

    squares = jnp.outer(diagonal(old.rows), diagonal(old.columns))
    return jnp.sqrt(squares / (old.rows.size.mean() + TINY))


def _aligned(leaf: Leaf, old: OldFactors) -> OldFactors | None:
    """With the longer side for the rows; or None if the leaf is now split in another way."""
    rows, columns = leaf.sides
    if columns and columns < rows:
        old = old._replace(rows=old.columns, columns=old.rows)
    is_in_order = leaf.letters.lower() == "".join(sorted(leaf.letters.lower(), reverse=True))
    lengths = len(old.unit), old.rows.size.shape[1], old.columns.size.shape[1]
    return old if is_in_order and lengths == (leaf.layers, *leaf.group[:2]) else None


def _factors(
    leaf: Leaf, old: Any, sizes: jax.Array, weights: jax.Array, mean: jax.Array
) -> Factors:
    new, power = Factors.start(leaf.group), jnp.mean(sizes**2)
    weights = jnp.where(abs(weights) < 1e15, weights, 0)
    rows = _side(new.rows, old and old.rows, power, weights, mean)
    columns = _side(new.columns, old and old.columns, power, weights.T, mean.T)
    kept = [
        jnp.mean(x.size * x.whitening() ** 2) / (power + TINY)
        for x in (rows, columns)
        if x.size is not None
    ]
    return Factors(rows, columns, math.prod(kept, start=power), power, new.drift)


def _side(new: Side, old: Any, power: jax.Array, weights: jax.Array, mean: jax.Array) -> Side:
    """It keeps the leading ones of the old directions, and what was known along them."""
    size, fit, basis = jnp.ones_like(new.fit.variance), new.fit[2:], new.basis
    if old and basis is None:
        fit = (old.covariance, old.variance) if old.basis is None else fit
    elif old and old.basis is not None:
        kept = jnp.argsort(-old.size[: old.basis.shape[1]])[: basis.shape[1]]

        def carried(values: jax.Array) -> jax.Array:
            return new.with_the_rest(values[kept], values.sum())

        relative = old.size / (old.size.mean() + TINY)
        size, basis = jnp.maximum(carried(relative), 0), old.basis[:, kept]
        fit = carried(old.covariance * jnp.sqrt(relative * power)), carried(old.variance)
    new = new._replace(fit=Fit(probe(weights), probe(mean), *fit))
    if basis is None:
        return new
    image = trees.widen(basis) * (power * size)[None, : basis.shape[1]]
    return new._replace(size=power * size, basis=basis, image=image)
