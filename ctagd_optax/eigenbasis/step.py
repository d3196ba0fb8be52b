"""Eigentune's state, and what runs on each update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import branch
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree, blend, like
from ctagd_optax.eigenbasis import placement
from ctagd_optax.eigenbasis.factors import Factors, relative_slopes
from ctagd_optax.eigenbasis.layout import Group, Layout

EARLY_UPDATES = 40  # The curvature is not used in these. Each such stretch spaces the turns by 1.
CURVATURE_SHARE = 0.15  # Of the newest measurement.
MATRIX_LIMITS = (1 / 2, 2.0)  # On a matrix's curvature over that of all of them.

Stacks = dict[str, Factors]  # By group, with a leading axis over its matrices.


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    b1: ArrayLike
    b2: ArrayLike
    b3: ArrayLike
    slow_weight: ArrayLike
    curvature_power: ArrayLike
    turn_every: ArrayLike


class EigentuneState(NamedTuple):
    """State of `scale_by_eigentune`."""

    updates: jax.Array  # Not counting dropped gradients.
    drops: Drops
    fast: Tree  # M, the short mean of the normalized gradient.
    slow: Tree  # Ḡ, the long one.
    centroid: Tree  # The long mean of the weights.
    factors: Any  # `Stacks`.
    members: Any  # By group, the places of its leaves in the tree.

    @classmethod
    def start(cls, params: Tree, layout: Layout) -> "EigentuneState":
        leaves = jax.tree.leaves(params)
        factors = {
            group.name: placement.spread(_new_stack(group, len(places)), leaves[places[0]])
            for group, places in layout.groups
        }
        members = {group.name: jnp.array(places, jnp.int32) for group, places in layout.groups}
        buffers = (trees.new_buffer(params) for _ in range(3))
        # `optax.tree.map_params` compares with the state of no params, where a leaf fits any tree.
        by_group = (each or trees.new_count() for each in (factors, members))
        return cls(trees.new_count(), Drops.start(), *buffers, *by_group)

    @property
    def buffer(self) -> Tree:
        return self.centroid

    def curvature(self) -> Tree:
        return placement.sharded_like(self.centroid, _curvature, self)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"updates": self.updates, **self.drops.scalars()}


@functools.partial(jax.jit, static_argnames="layout")
def step(
    state: EigentuneState, grads: Tree, params: Tree, settings: Settings, layout: Layout
) -> tuple[Tree, EigentuneState]:
    if not layout.groups:
        return grads, state._replace(updates=trees.count_if(True, state.updates))
    update = functools.partial(_update, layout=layout)
    directions, state = placement.sharded_like(
        (state.centroid, state), update, state, grads, params, settings
    )
    mesh = trees.mesh_of(params)
    if mesh is not None and not mesh.explicit_axes:
        on_mesh = next(leaf for leaf in jax.tree.leaves(params) if trees.mesh_of(leaf))
        state = state._replace(factors=placement.spread(state.factors, on_mesh))
    return trees.as_updates(state.drops.or_nan(directions), grads, params), state


def _update(
    state: EigentuneState, grads: Tree, params: Tree, settings: Settings, layout: Layout
) -> tuple[Tree, EigentuneState]:
    gradients = layout.stack(grads)
    is_finite = norms.all_finite(gradients)
    count = trees.count_if(is_finite, state.updates)
    b1, b2, b3, slow_weight, power, _, t = (
        jnp.asarray(x, trees.wide_dtype(params)) for x in (*settings, jnp.maximum(count, 1))
    )

    def share(decay: jax.Array) -> jax.Array:
        """Of the newest value in a running mean, which is a plain mean at first."""
        return jnp.where(is_finite, jnp.maximum(1 - decay, 1 / t), 0)

    both = _each(Factors.normalize, state.factors, gradients, shared=[share(b2)])
    factors, gradients = ({name: pair[i] for name, pair in both.items()} for i in range(2))
    factors = _each(Factors.observe, factors, gradients, shared=[share(b2)])

    normalized = layout.unstack(gradients, state.slow)
    fast, slow = blend(state.fast, normalized, share(b1)), blend(state.slow, normalized, share(b3))
    centroid = trees.approach(state.centroid, params, share(b3))

    def retune(factors: Stacks) -> Stacks:
        displacement = layout.stack(trees.minus(params, centroid))
        displacement = jax.tree.map(lambda x: jnp.where(abs(x) < 1e15, x, 0), displacement)
        change = trees.minus(gradients, layout.stack(slow))
        factors = _each(Factors.measure, factors, displacement, change, shared=[CURVATURE_SHARE])
        return _each(Factors.turned, factors)

    gap = jnp.clip(-(-count // EARLY_UPDATES), 1, jnp.asarray(settings.turn_every, jnp.int32))
    factors = branch(is_finite & (count % gap == 0), retune, factors)

    power = jnp.where(count <= EARLY_UPDATES, 0, power)
    weight = slow_weight * (1 - b3**t)
    momentum = layout.stack(jax.tree.map(jnp.add, fast, trees.scale(weight, slow)))
    gains = trees.scale(jnp.where(is_finite, 1, 0), _gains(factors, 2 * power))
    directions = _each(Factors.direction, factors, momentum, gains, shared=[power])
    return layout.unstack(directions, trees.new_buffer(params)), EigentuneState(
        count, state.drops.after(is_finite), fast, slow, centroid, factors, state.members
    )


def _gains(factors: Stacks, power: jax.Array) -> dict[str, jax.Array]:
    """Per matrix, the factor on its step: flatter matrices take longer ones. Vectors keep 1."""
    gains = {name: jnp.ones_like(stack.level) for name, stack in factors.items()}
    rows = {name: stack.rows for name, stack in factors.items() if stack.columns.size.shape[1] > 1}
    if rows:
        covariance = jnp.concatenate([like(s.covariance.mean(1), power) for s in rows.values()])
        variance = jnp.concatenate([like(s.variance.mean(1), power) for s in rows.values()])
        joined = relative_slopes(covariance, variance, MATRIX_LIMITS) ** -power
        parts = jax.lax.split(joined, [len(gains[name]) for name in rows])
        gains |= {name: like(part, gains[name]) for name, part in zip(rows, parts, strict=True)}
    return gains


def _each(formula: Any, factors: Stacks, *stacks: Any, shared: Any = ()) -> Any:
    """Applies a formula for one matrix to every matrix of every group."""

    def apply(one: Factors, *matrices: jax.Array) -> Any:
        return formula(one, *matrices, *(like(number, one.level) for number in shared))

    return {name: jax.vmap(apply)(factors[name], *(s[name] for s in stacks)) for name in factors}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _new_stack(group: Group, leaves: int) -> Factors:
    one = Factors.start(*group.matrix, jnp.dtype(group.dtype))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (leaves * group.layers, *x.shape)), one)


def _curvature(state: EigentuneState) -> Tree:
    """The state does not say which axes were stacked, so each leaf is looked up in `members`."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.zeros_like, state.centroid))
    stacks = _each(Factors.curvature, state.factors) if isinstance(state.factors, dict) else {}
    for place, leaf in enumerate(leaves):
        for axes in range(leaf.ndim + 1):
            name = Group(leaf.shape, axes, leaf.dtype.name).name
            if name in stacks:
                is_here = state.members[name] == place
                found = stacks[name].reshape(-1, *leaf.shape)[is_here.argmax()]
                leaves[place] = jnp.where(is_here.any(), trees.saturate(found), leaves[place])
    return jax.tree.unflatten(structure, leaves)
