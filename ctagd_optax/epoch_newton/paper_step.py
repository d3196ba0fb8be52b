"""CT-AGD as published: its state and its update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton import factor
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.factor import Bounds
from ctagd_optax.epoch_newton.quantile import Quantile, clipped_quantile
from ctagd_optax.epoch_newton.secants import SecantSums
from ctagd_optax.epoch_newton.wrapper import Moment, RunBase


class PaperState(NamedTuple):
    """State of `curvature_tuned(variant="paper")`."""

    clock: Clock
    drops: Drops
    sums: SecantSums
    gamma: Quantile  # γ, and the shares of the Ĥ that it came from.
    multiplier: jax.Array  # On the base's next update.
    newton_norm: jax.Array
    min_curvature: jax.Array  # The bounds are kept for `curvature`.
    max_curvature: jax.Array
    base: optax.OptState
    end_of_epoch: Any = None

    @classmethod
    def start(cls, params: Tree, base: optax.OptState, bounds: Bounds) -> "PaperState":
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return cls(
            clock=Clock.start(),
            drops=Drops.start(),
            sums=SecantSums.start(params),
            gamma=factor.first_gamma(params),
            multiplier=scalar(1),
            newton_norm=scalar(0),
            min_curvature=scalar(bounds.min_curvature),
            max_curvature=trees.saturate(scalar(bounds.max_curvature)),
            base=base,
        )

    @property
    def buffer(self) -> Tree:
        return self.sums.curvature

    def curvature(self, params: Tree = None) -> Tree:
        bounds = self.min_curvature, self.max_curvature
        return trees.each(_clipped, self.sums.curvature, given=bounds)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {
            **factor.scalars(self.gamma, self.multiplier),
            "newton_norm": self.newton_norm,
            **self.clock.scalars(),
            **self.drops.scalars(),
        }


def step(
    state: PaperState,
    grads: Tree,
    params: Tree,
    moment: Moment,
    run_base: RunBase,
    bounds: Bounds,
    eps: ArrayLike,
    averages: bool,
) -> tuple[Tree, PaperState]:
    return _step(state, grads, params, run_base(grads, params), moment, bounds, eps, averages)


@functools.partial(jax.jit, static_argnames="averages")
def _step(
    state: PaperState,
    grads: Tree,
    params: Tree,
    base_updates: Tree,
    moment: Moment,
    bounds: Bounds,
    eps: ArrayLike,
    averages: bool,
) -> tuple[Tree, PaperState]:
    quantile, lower, upper, eps, newton_rate, t = (
        like(x, state.multiplier)
        for x in (*bounds, eps, moment.newton_rate, state.clock.step_in_epoch)
    )
    is_finite = norms.all_finite(grads)
    sums = state.sums.observe(grads, params, is_finite, t, eps, averages)
    limits = lower, trees.saturate(upper)
    newton = jnp.where(sums.is_open, newton_rate, 0), limits

    def end_epoch(_: Any) -> tuple[Quantile, jax.Array]:
        def squares(gradient: jax.Array, curvature: jax.Array) -> norms.Squares:
            return norms.Squares.of(trees.each(_newton, gradient, curvature, given=newton))

        length = norms.sum_of(squares, sums.gradient, sums.curvature).norm.value
        return clipped_quantile(sums.curvature, quantile, *limits, default=1), length

    gamma, newton_norm = in_place(moment.is_last, end_epoch, (state.gamma, state.newton_norm))
    given = moment.is_last, state.multiplier, newton
    steps = trees.each(_chosen, sums.gradient, sums.curvature, base_updates, given=given)
    clock = state.clock.tick(moment.is_last)
    return trees.as_updates(steps, grads, params), state._replace(
        clock=clock,
        drops=state.drops.after(is_finite),
        sums=sums._replace(is_open=sums.is_open & ~moment.is_last),
        gamma=gamma,
        multiplier=factor.annealed(gamma.value, clock.step_in_epoch, moment.steps_per_epoch),
        newton_norm=newton_norm,
        min_curvature=limits[0],
        max_curvature=limits[1],
    )


def _clipped(curvature: jax.Array, limits: Any) -> jax.Array:
    """Ĥ = clip(num / (den + ε), λ_min, λ_max)."""
    return jnp.clip(curvature, *limits)


def _newton(gradient: jax.Array, curvature: jax.Array, given: Any) -> jax.Array:
    """−η₂·g̃/Ĥ."""
    rate, limits = given
    return trees.saturate(-rate * gradient / _clipped(curvature, limits))


def _chosen(gradient: jax.Array, curvature: jax.Array, step: jax.Array, given: Any) -> jax.Array:
    """The Newton step stands in for the epoch's last first-order one."""
    is_last, multiplier, newton = given
    return jnp.where(
        is_last, _newton(gradient, curvature, newton), multiplier * like(step, gradient)
    )
