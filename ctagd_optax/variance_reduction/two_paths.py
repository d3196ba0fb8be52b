"""The two paths of Algorithm 2, normalized STORM and AdaGrad-Norm, each with its reservoir.

A path takes its step in the point asked for, and keeps a copy only when `params` will leave it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.norms import Norm
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.variance_reduction import candidates
from ctagd_optax.variance_reduction.candidates import Reservoir
from ctagd_optax.variance_reduction.constants import SMALL_GRADIENT
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.query import Query
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import Key
from ctagd_optax.variance_reduction.stages import Stage, is_in


class Visit(NamedTuple):
    """One gradient, with where and why it was taken."""

    stage: jax.Array
    number: jax.Array  # From 0.
    grads: Tree
    grad_norm: Norm
    point: Callable[[], Tree]  # A function, so that XLA computes it only where it is used.

    def at(self, *stages: Stage) -> jax.Array:
        return is_in(self.stage, *stages)

    def store(self, order: InOrder, flag: jax.Array, buffer: Tree) -> Tree:
        return order.when(flag, lambda _: self.point(), buffer)


class StormPath(NamedTuple):
    point: Tree
    estimator: Estimator
    reservoir: Reservoir
    rounds: jax.Array
    noise: jax.Array  # √Σ‖g(x_t) − g(x_{t−1})‖², measured by the practical variant only.

    @classmethod
    def start(cls, params: Tree, key: Key) -> "StormPath":
        return cls(
            point=trees.new_buffer(params),
            estimator=Estimator.start(params),
            reservoir=Reservoir.start(params, key, stream=1),
            rounds=trees.new_count(),
            noise=jnp.zeros((), trees.wide_dtype(params)),
        )

    @property
    def rate(self) -> jax.Array:
        """η_t = β_t = t^(−2/3)."""
        return like(self.rounds, self.noise) ** (-2 / 3)

    def observe(
        self, order: InOrder, visit: Visit, same_sample: jax.Array, practical: bool
    ) -> "StormPath":
        ends_round = visit.at(Stage.STORM_START, Stage.STORM_CLOSE)
        rounds = trees.count_if(ends_round, self.rounds)
        rate = self._replace(rounds=rounds).rate
        grads, is_finite, estimator = visit.grads, visit.grad_norm.is_finite, self.estimator

        is_pair = visit.at(Stage.STORM_CLOSE) & is_finite & estimator.is_holding & same_sample
        noise = self.noise
        if practical:
            noise = trees.saturate(jnp.hypot(noise, estimator.gap(order, is_pair, grads)))
        estimator = estimator.mix(order, visit.at(Stage.STORM_START) & is_finite, grads, 1)
        estimator = estimator.close_pair(order, is_pair, grads, rate)
        estimator = estimator.hold(order, visit.at(Stage.STORM_OPEN) & is_finite, grads)

        log_weight = candidates.recency(rounds) if practical else jnp.log(rate)
        reservoir = self.reservoir.offer(order, ends_round, visit.point, log_weight, visit.number)
        point = visit.store(order, ends_round, self.point)
        return StormPath(point, estimator, reservoir, rounds, noise)

    def step(
        self, order: InOrder, visit: Visit, query: Query, params: Tree, step_scale: ArrayLike
    ) -> Query:
        length = like(step_scale, self.noise) * self.rate
        return query.move(order, visit.at(Stage.STORM_OPEN), params, self.estimator.step(length))


class AdaGradPath(NamedTuple):
    point: Tree
    scale: AdaGradScale
    reservoir: Reservoir
    rounds: jax.Array

    @classmethod
    def start(cls, params: Tree, key: Key, practical: bool) -> "AdaGradPath":
        return cls(
            point=trees.new_buffer(params),
            scale=AdaGradScale.start(params, SMALL_GRADIENT if practical else 1),
            reservoir=Reservoir.start(params, key, stream=2),
            rounds=trees.new_count(),
        )

    def observe(self, order: InOrder, visit: Visit, practical: bool) -> "AdaGradPath":
        is_due = visit.at(Stage.ADAGRAD)
        rounds = trees.count_if(is_due, self.rounds)
        log_weight = candidates.recency(rounds) if practical else 0
        reservoir = self.reservoir.offer(order, is_due, visit.point, log_weight, visit.number)
        scale = optax.tree.where(is_due, self.scale.grow(visit.grad_norm), self.scale)
        point = visit.store(order, visit.number == 0, self.point)
        return AdaGradPath(point, scale, reservoir, rounds)

    def step(
        self, order: InOrder, visit: Visit, query: Query, params: Tree, rate: ArrayLike
    ) -> Query:
        step = functools.partial(self.scale.step, visit.grads, visit.grad_norm, rate)
        return query.move(order, visit.at(Stage.ADAGRAD), params, step)
