"""Two one-point summaries of a path: a random iterate, and an average of the later ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.constants import RECENCY
from ctagd_optax.variance_reduction.samples import Key, key_at, key_data

_AVERAGED_POINTS = 4096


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
        never = jnp.array(jnp.finfo(jnp.float32).max, jnp.float32)
        return cls(trees.new_buffer(params), trees.new_count(-1), never, key_data(key, stream))

    def offer(
        self,
        order: InOrder,
        flag: ArrayLike,
        point: Callable[[], Tree],
        log_weight: ArrayLike,
        count: jax.Array,
    ) -> "Reservoir":
        """Offers the point of update `count`. The very first point stands in until one is kept."""
        log_time = _log_exponential(key_at(self.key, count)) - jnp.asarray(log_weight, jnp.float32)
        wins = flag & (log_time < self.log_time)
        is_taken = wins | (count == 0)
        return Reservoir(
            point=order.when(is_taken, lambda _: point(), self.point),
            kept_at=jnp.where(is_taken, count, self.kept_at),
            log_time=jnp.where(wins, log_time, self.log_time),
            key=self.key,
        )


def _log_exponential(key: jax.Array) -> jax.Array:
    """From 64 bits: the 23 of `jax.random.uniform` cannot resolve a chance of one in a million."""
    bits = jax.random.bits(key, (2,), jnp.uint32).astype(jnp.float32)
    uniform = (bits[0] + (bits[1] + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


def recency(t: jax.Array) -> jax.Array:
    """The log of the weight that favours later iterates, for t ≥ 1."""
    return RECENCY * jnp.log(t.astype(jnp.float32))


def average_in(
    order: InOrder, flag: ArrayLike, average: Tree, point: Callable[[], Tree], t: jax.Array
) -> Tree:
    """Adds iterate t ≥ 1 to an average with weights of about t**RECENCY.

    A long path is thinned out, since float32 would round a tiny share away. The stride is odd so
    that it sees both sides of an oscillation.
    """
    dtype = trees.wide_dtype(average)
    stride = 1 + t // (2 * _AVERAGED_POINTS) * 2
    share = (RECENCY + 1) * stride.astype(dtype) / (t.astype(dtype) + RECENCY)
    return order.when(
        flag & (t % stride == 0), lambda old: trees.blend(old, point(), share), average
    )
