"""Finding our states inside Optax wrappers and Flax containers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton.centroid_step import CentroidNewtonState
from ctagd_optax.epoch_newton.ctagd_step import CurvatureTunedState
from ctagd_optax.variance_reduction.adaptive_step import AdaptiveState
from ctagd_optax.variance_reduction.anytime import AnytimeState
from ctagd_optax.variance_reduction.blocks import (
    AdaGradNormState,
    NormalizedMomentumState,
    NormalizedStormState,
)
from ctagd_optax.variance_reduction.reservoir import ReservoirState

WITH_CURVATURE = (CentroidNewtonState, CurvatureTunedState)
WITH_ANSWER = (AdaptiveState, AnytimeState, CentroidNewtonState, ReservoirState)
WITH_SAMPLES = (AdaptiveState, AnytimeState, NormalizedStormState)
OURS = (*WITH_CURVATURE, *WITH_ANSWER, *WITH_SAMPLES, NormalizedMomentumState, AdaGradNormState)


class Found(NamedTuple):
    group: str  # The labels of the partitions and named chains around the state.
    state: Any


def find(opt_state: optax.OptState, kinds: tuple[type[tuple], ...]) -> list[Found]:
    """Every state of these kinds, a base's before its wrapper's, with plain arrays as leaves."""

    def walk(tree: Tree, labels: tuple[str, ...]) -> list[Found]:
        found = []
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, kinds)):
            if isinstance(node, kinds):
                group = labels + tuple(
                    str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey)
                )
                found += [*walk(tuple(node), group), Found("/".join(group), node)]
        return found

    return walk(unwrapped(opt_state), ())


def fill(tree: Tree, part: Tree, combine: Callable[[jax.Array, jax.Array], jax.Array]) -> Tree:
    """Replaces each leaf of `tree` that `part` covers by `combine(leaf, part's leaf)`.

    Leaves are matched by path, since `masked` and `partition` cut out whole subtrees, and NNX
    wraps the state and the params in different classes.
    """
    leaves = dict(_by_path(unwrapped(tree)))
    for path, leaf in _by_path(part):
        if isinstance(leaf, tuple):
            leaf = jax.lax.complex(*leaf)
        if path not in leaves or jnp.shape(leaves[path]) != leaf.shape:
            raise ValueError(
                f"The optimizer state holds a leaf {path} of shape {leaf.shape}, which `params` "
                "lacks: pass the tree that `init` was given."
            )
        leaves[path] = combine(leaves[path], leaf)
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())


def _by_path(tree: Tree) -> list[tuple[tuple[str, ...], Any]]:
    def is_split_complex(node: Any) -> bool:
        return type(node).__name__ == "SplitRealAndImaginaryArrays"

    return [
        (tuple(jax.tree_util.keystr((key,), simple=True) for key in path), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_split_complex)
    ]


def unwrapped(tree: Tree) -> Tree:
    """Unwraps NNX variables, without importing Flax."""

    def is_variable(node: Any) -> bool:
        return hasattr(type(node), "get_metadata")

    return jax.tree.map(
        lambda node: jax.tree.leaves(node)[0] if is_variable(node) else node,
        tree,
        is_leaf=is_variable,
    )
