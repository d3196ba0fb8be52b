"""Validating frozen candidates one after another, and choosing among them (Lemma 2)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like


class Tournament(NamedTuple):
    """The caller keeps the mean gradient of the current candidate, mixing in `share` of each."""

    candidate: jax.Array
    taken: jax.Array  # Samples of this candidate so far,
    finite: jax.Array  # how many of them were finite,
    root_mean_square: jax.Array  # and their size.
    norms: jax.Array  # Per candidate, the norm of its mean gradient; 0 until it is measured.
    leader: jax.Array
    bar: jax.Array  # What a challenger must get under.

    @classmethod
    def start(cls, params: Tree, candidates: int) -> "Tournament":
        dtype = trees.wide_dtype(params)
        return cls(
            candidate=trees.new_count(),
            taken=trees.new_count(),
            finite=trees.new_count(),
            root_mean_square=jnp.zeros((), dtype),
            norms=jnp.zeros(candidates, dtype),
            leader=trees.new_count(),
            bar=jnp.zeros((), dtype),
        )

    @property
    def share(self) -> jax.Array:
        return 1 / like(self.finite + 1, self.bar)

    def record(
        self,
        order: InOrder,
        flag: jax.Array,
        grad_norm: Norm,
        mean: Tree,
        *,
        samples: ArrayLike,
        handicaps: tuple[float, ...],
        beyond_noise: bool,
    ) -> "Tournament":
        """Counts a gradient that `mean` already includes, and judges after `samples` of them.

        A challenger takes the lead if its norm, times its handicap, is under the leader's; with
        `beyond_noise`, under it by more than that norm's standard error. Ties keep the leader.
        """
        counts = flag & grad_norm.is_finite
        finite = trees.count_if(counts, self.finite)
        size = jnp.hypot(
            jnp.sqrt(1 - self.share) * self.root_mean_square,
            jnp.sqrt(self.share) * like(grad_norm.value, self.bar),
        )
        size = jnp.where(counts, size, self.root_mean_square)
        is_complete = flag & (self.taken + 1 >= samples)

        norm = validation_norm(order, is_complete, mean, finite)
        bar = norm
        if beyond_noise:
            variance = jnp.where(size > norm, 1 - (norm / size) ** 2, 0)
            bar -= size * jnp.sqrt(variance / like(jnp.maximum(finite - 1, 1), norm))
        is_current = jnp.arange(len(handicaps)) == self.candidate
        handicap = jnp.sum(jnp.where(is_current, like(jnp.array(handicaps), norm), 0))
        leads = is_complete & ((self.candidate == 0) | (handicap * norm < self.bar))
        return Tournament(
            candidate=trees.count_if(is_complete, self.candidate),
            taken=jnp.where(is_complete, 0, trees.count_if(flag, self.taken)),
            finite=jnp.where(is_complete, 0, finite),
            root_mean_square=size,
            norms=jnp.where(is_complete & is_current, norm, self.norms),
            leader=jnp.where(leads, self.candidate, self.leader),
            bar=jnp.where(leads, bar, self.bar),
        )


def validation_norm(order: InOrder, flag: jax.Array, mean: Tree, finite: jax.Array) -> jax.Array:
    """‖mean‖. A candidate with no finite gradient gets the largest float, and so loses."""
    dtype = trees.wide_dtype(mean)
    worst = jnp.array(jnp.finfo(dtype).max, dtype)
    return order.when(flag & (finite > 0), lambda _: norms.norm(mean).value, worst)


def norm_diagnostics(norms: jax.Array) -> dict[str, jax.Array]:
    return {f"validation_norm_{i}": norms[..., i] for i in range(norms.shape[-1])}


def choose(index: jax.Array, candidates: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jax.lax.select_n(index, *leaves), *candidates)
