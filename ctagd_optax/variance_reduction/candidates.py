"""Candidates for the answer: a random iterate of a path, and its validation (Lemma 2)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction.samples import Key, key_at, key_data

_NEVER = float(jnp.finfo(jnp.float32).max)


class Reservoir(NamedTuple):
    """Keeps iterate t with probability w_t / Σ w.

    Each iterate draws an exponential time of rate w_t, and the earliest is kept. That has the law
    of the paper's "replace with probability w_t / W_t", without a sum that stalls in float32.
    """

    point: Tree
    kept_at: jax.Array  # The update that offered `point`, from 0; −1 while there is none.
    log_time: jax.Array
    key: jax.Array

    @classmethod
    def start(cls, params: Tree, key: Key, stream: int) -> "Reservoir":
        never = jnp.array(_NEVER, jnp.float32)
        return cls(trees.new_buffer(params), trees.new_count(-1), never, key_data(key, stream))

    def draw(self, flag: ArrayLike, weight: ArrayLike, count: jax.Array) -> "Reservoir":
        """Decides on the point of update `count`. The very first stands in until one is kept."""
        log_weight = jnp.log(jnp.asarray(weight, jnp.float32))
        log_time = _log_exponential(key_at(self.key, count)) - log_weight
        wins = flag & (log_time < self.log_time)
        return self._replace(
            kept_at=jnp.where(wins | (count == 0), count, self.kept_at),
            log_time=jnp.where(wins, log_time, self.log_time),
        )

    def wants(self, count: jax.Array) -> jax.Array:
        """Whether the draw fell on this update. That is rare, so copying the point is apart."""
        return self.kept_at == count

    def take(self, point: Tree, count: jax.Array) -> "Reservoir":
        return self._replace(point=trees.where(self.wants(count), point, self.point))

    def reopened(self, flag: jax.Array) -> "Reservoir":
        """If `flag` is true, the next point offered is sure to be kept."""
        return self._replace(log_time=jnp.where(flag, _NEVER, self.log_time))


def _log_exponential(key: jax.Array) -> jax.Array:
    """From 64 bits: the 23 of `jax.random.uniform` cannot resolve a chance of one in a million."""
    bits = jax.random.bits(key, (2,), jnp.uint32).astype(jnp.float32)
    uniform = (bits[0] + (bits[1] + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


class Validation(NamedTuple):
    """One frozen candidate's fresh gradients. The caller keeps their mean, with `share` of each."""

    taken: jax.Array
    finite: jax.Array
    root_mean_square: jax.Array  # Always 0. It gives the scores their dtype.

    @classmethod
    def start(cls, params: Tree) -> "Validation":
        return cls(trees.new_count(), trees.new_count(), jnp.zeros((), trees.wide_dtype(params)))

    def share(self, flag: jax.Array) -> jax.Array:
        return jnp.where(flag, 1 / like(self.finite + 1, self.root_mean_square), 0)

    def after(self, flag: ArrayLike, is_finite: jax.Array) -> "Validation":
        finite = trees.count_if(flag & is_finite, self.finite)
        return self._replace(taken=trees.count_if(flag, self.taken), finite=finite)

    def cleared(self, flag: jax.Array) -> "Validation":
        return trees.where(flag, optax.tree.zeros_like(self), self)

    def score(self, mean: Tree) -> jax.Array:
        """‖mean‖. A candidate with no finite gradient gets the largest float, and so loses."""
        worst = jnp.finfo(self.root_mean_square.dtype).max
        return jnp.where(self.finite > 0, norms.norm(mean).value, worst)
