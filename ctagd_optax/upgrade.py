"""Opening checkpoints whose state has an earlier layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common import norms
from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton.centroid_step import CentroidNewtonState
from ctagd_optax.epoch_newton.clock import EpochClock
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.verdict import GradientSizes
from ctagd_optax.state_search import unwrapped


class _CentroidFormat1(NamedTuple):
    clock: EpochClock
    regression: Regression
    newton_norm: jax.Array
    newton_rate: jax.Array
    trust_radius: jax.Array
    base: optax.OptState


_SHARED = len(_CentroidFormat1._fields)


def upgrade_state(restore: Callable[[Tree], Tree], target: Tree) -> Tree:
    """Restores a checkpoint of format 1, which differs only in the state of `centroid_newton`.

    Args:
        restore: From a template of the old layout to the restored tree, as
            `lambda template: flax.serialization.from_bytes(template, data)`.
        target: What you would restore into: a fresh optimizer state, or any tree that holds one.

    Returns:
        The restored tree in today's layout. Nothing in the checkpoint is lost or changed.
    """
    return _upgraded(target, restore(_as_format_1(target)))


def _is_centroid(node: Any) -> bool:
    return isinstance(node, CentroidNewtonState)


def _as_format_1(tree: Tree) -> Tree:
    def convert(node: Any) -> Any:
        return _CentroidFormat1(*_as_format_1(node[:_SHARED])) if _is_centroid(node) else node

    return jax.tree.map(convert, tree, is_leaf=_is_centroid)


def _upgraded(target: Tree, restored: Tree) -> Tree:
    def convert(fresh: Any, old: Any) -> Any:
        if not _is_centroid(fresh):
            return old
        kept = _upgraded(fresh[:_SHARED], old[:_SHARED])
        # NNX wraps the leaves, so the new ones take the fresh state's containers.
        added = jax.tree.leaves(_added_fields(*unwrapped(kept[:2])))
        structure = jax.tree.structure(fresh[_SHARED:])
        return CentroidNewtonState(*kept, *jax.tree.unflatten(structure, added))

    return jax.tree.map(convert, target, restored, is_leaf=_is_centroid)


def _added_fields(clock: EpochClock, fit: Regression) -> tuple[GradientSizes, Tree, jax.Array]:
    """The open epoch's gradient norms were not saved. As noisy ones, they keep its answer."""
    if jnp.ndim(clock.epoch):  # A state that `pmap` or `vmap` has stacked.
        return jax.vmap(_added_fields)(clock, fit)
    size = 4 * norms.norm(fit.gradient).value
    sizes = GradientSizes(jnp.copy(clock.step_in_epoch), size, jnp.copy(size))
    return sizes, jax.tree.map(jnp.copy, fit.centroid), jnp.array(False)
