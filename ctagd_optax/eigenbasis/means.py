"""The running means that every update moves: the gradient's scales, and two momenta."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ctagd_optax.common import trees
from ctagd_optax.common.trees import blend, like, widen
from ctagd_optax.eigenbasis.layout import Group
from ctagd_optax.eigenbasis.scales import Divisors, Scales


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    b1: Any
    b2: Any
    b3: Any
    eps: Any
    slow_weight: Any
    curvature_power: Any
    turn_every: Any


class Now(NamedTuple):
    """The numbers that all matrices share on one update."""

    t: jax.Array
    largest: jax.Array  # Of the gradient's entries,
    size: jax.Array  # and what that counts as.
    settings: Settings

    def cast(self, dtype: DTypeLike) -> "Now":
        return jax.tree.map(lambda number: jnp.asarray(number, dtype), self)


class Means(NamedTuple):
    scales: Scales
    fast: jax.Array  # The short mean of the normalized gradient,
    slow: jax.Array  # and the long one, times its weight.

    @classmethod
    def start(cls, group: Group, mu_dtype: DTypeLike | None) -> "Means":
        fast, slow = (jnp.zeros(group[:2], x) for x in (group.narrow, mu_dtype or group.wide))
        return cls(Scales.start(group), fast, slow)

    def after(self, gradient: jax.Array, group: Group, now: Now) -> tuple["Means", Divisors]:
        """What the short mean holds back of a large gradient goes to the long one: none is lost."""
        t, largest, size, (b1, b2, b3, eps, slow_weight, *_) = now.cast(group.wide)
        own = trees.scale(size, Scales.of(widen(gradient) / largest))
        divisors = self.scales.for_gradient(own, group, eps + 1e-18 * size, t)
        divisors = divisors._replace(rows=trees.saturate(divisors.rows / size * largest))
        held, excess = divisors.held(gradient), divisors.excess
        memory = jnp.clip(jnp.minimum(t - 1, 20 + t / 20), 1, 1 / (1 - b2))
        return Means(
            self.scales.mixed(own, 1 / memory),
            blend(like(self.fast, held), held, jnp.maximum(1 - b1, 1 / t)),
            blend(like(self.slow, held), (slow_weight * excess + excess - 1) * held, 1 - b3),
        ), divisors

    @property
    def momentum(self) -> jax.Array:
        fast = widen(self.fast)
        return like(fast + like(self.slow, fast), self.fast)
