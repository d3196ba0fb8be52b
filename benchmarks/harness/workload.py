"""What the harness needs to know of a training problem."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax

type Tree = Any


class Splits(NamedTuple):
    """Trees of arrays with a row per example; or None, if the loss draws its own examples."""

    train: Tree = None
    validation: Tree = None
    test: Tree = None


class Sample(NamedTuple):
    batch: Tree
    key: jax.Array
    step: jax.Array


class Workload(NamedTuple):
    """`collect(params, world, sample)` is for on-policy data, and is None at first.

    The world that it returns then stands in for the batch and for the held-out split. A
    classifier's `score` is a pair: the loss, and the error rate.
    """

    start: Callable[[jax.Array], Tree]  # From a key to params.
    loss: Callable[[Tree, Sample], jax.Array]
    score: Callable[[Tree, Tree, Tree], jax.Array]  # Of params, held-out data and training data.
    steps: int
    rate: float  # AdamW's usual one.
    splits: Splits = Splits()
    batch: int = 0
    usual: Mapping[str, float] = MappingProxyType({})  # AdamW's other usual settings.
    collect: Callable[[Tree, Tree, Sample], Tree] | None = None


def supervised(
    start: Callable[[jax.Array], Tree], error: Callable[..., jax.Array], **fields: Any
) -> Workload:
    """The mean of `error(params, *columns)`, on a batch or on a held-out split."""
    return Workload(
        start,
        lambda params, sample: error(params, *sample.batch).mean(),
        lambda params, held_out, _: error(params, *held_out).mean(),
        **fields,
    )


def synthetic(
    start: Callable[[jax.Array], Tree], error: Callable[..., jax.Array], size: int, **fields: Any
) -> Workload:
    """The mean of `error(params, key, examples)`, on `size` examples or on many fixed ones."""
    return Workload(
        start,
        lambda params, sample: error(params, sample.key, size).mean(),
        lambda params, *_: error(params, jax.random.key(0), 256 * size).mean(),
        **fields,
    )
