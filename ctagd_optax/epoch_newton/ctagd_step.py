"""CT-AGD's state and its update."""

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
from ctagd_optax.epoch_newton.clock import Clock
from ctagd_optax.epoch_newton.quantile import Quantile, clipped_quantile
from ctagd_optax.epoch_newton.safeguards import VARIANTS, Guarded, Published
from ctagd_optax.epoch_newton.secants import SecantSums
from ctagd_optax.epoch_newton.wrapper import Moment


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    steps_per_epoch: ArrayLike
    min_curvature: ArrayLike
    max_curvature: ArrayLike
    quantile: ArrayLike
    eps: ArrayLike


class CtagdState(NamedTuple):
    """State of `curvature_tuned` and `ctagd`."""

    clock: Clock
    drops: Drops
    sums: SecantSums
    variant: Published | Guarded
    gamma: Quantile  # γ, and the shares of the Ĥ that it came from.
    multiplier: jax.Array  # On the base's next update.
    newton_norm: jax.Array
    min_curvature: jax.Array  # The bounds are kept for `curvature`.
    max_curvature: jax.Array
    base: optax.OptState
    end_of_epoch: Any = None

    @classmethod
    def start(
        cls, params: Tree, base: optax.OptState, settings: Settings, variant: str
    ) -> "CtagdState":
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return cls(
            clock=Clock.start(),
            drops=Drops.start(),
            sums=SecantSums.start(params),
            variant=VARIANTS[variant].start(params),
            gamma=Quantile(scalar(1), scalar(0), scalar(0)),
            multiplier=scalar(1),
            newton_norm=scalar(0),
            min_curvature=scalar(settings.min_curvature),
            max_curvature=trees.saturate(scalar(settings.max_curvature)),
            base=base,
        )

    @property
    def buffer(self) -> Tree:
        return self.sums.curvature

    def curvature(self, params: Tree = None) -> Tree:
        """Ĥ = clip(num / (den + ε), λ_min, λ_max)."""
        return jax.tree.map(
            lambda h: jnp.clip(h, like(self.min_curvature, h), like(self.max_curvature, h)),
            self.sums.curvature,
        )

    def diagnostics(self) -> dict[str, jax.Array]:
        return {
            "gamma": self.gamma.value,
            "rate_multiplier": self.multiplier,
            "newton_norm": self.newton_norm,
            "share_at_min_curvature": self.gamma.share_at_lower,
            "share_at_max_curvature": self.gamma.share_at_upper,
            **self.clock.scalars(),
            **self.drops.scalars(),
        }


@functools.partial(jax.jit, static_argnames="averages")
def step(
    state: CtagdState,
    grads: Tree,
    params: Tree,
    base_updates: Tree,
    moment: Moment,
    settings: Settings,
    averages: bool,
) -> tuple[Tree, CtagdState]:
    """One update, given the base optimizer's."""
    length, lower, upper, quantile, eps, newton_rate, t = (
        like(x, state.multiplier)
        for x in (*settings, moment.newton_rate, state.clock.step_in_epoch)
    )
    is_finite = norms.all_finite(grads)
    sums = state.sums.observe(grads, params, is_finite, t, eps, averages)
    variant = state.variant.observe(grads, params, sums)
    state = state._replace(
        variant=trees.where(is_finite & state.sums.is_open, variant, state.variant),
        sums=sums,
        min_curvature=lower,
        max_curvature=trees.saturate(upper),
    )
    has_gradient = state.sums.is_open

    # XLA overwrites a buffer in place only if it sees that all reads came first. So the next secant
    # starts after the first branch, and the weights move after the second.
    gamma, is_open = in_place(
        moment.is_last,
        lambda _: (next_gamma(state, quantile), jnp.array(False)),
        (state.gamma, has_gradient),
    )
    state = state._replace(sums=sums.start_secant(grads, params, is_finite & is_open, is_open))

    def newton() -> Tree:
        return newton_step(state, params, jnp.where(has_gradient, newton_rate, 0), t + 1)

    newton_norm, has_ended = in_place(
        moment.is_last,
        lambda _: (norms.norm(newton()).value, jnp.array(True)),
        (state.newton_norm, jnp.array(False)),
    )
    first_order = trees.scale(state.multiplier, jax.tree.map(like, base_updates, state.buffer))
    steps = trees.where(has_ended, state.variant.last_step(newton(), first_order), first_order)

    clock = state.clock.tick(moment.is_last)
    gamma_t = gamma.value - (gamma.value - 1) * like(clock.step_in_epoch, length) / length
    return trees.as_updates(steps, grads, params), state._replace(
        clock=clock,
        drops=state.drops.after(is_finite),
        gamma=gamma,
        multiplier=state.variant.multiplier(1 / gamma_t),
        newton_norm=newton_norm,
    )


def next_gamma(state: CtagdState, quantile: jax.Array) -> Quantile:
    """The ω-quantile of Ĥ."""
    bounds, counted = (state.min_curvature, state.max_curvature), state.variant.counted(state.sums)
    found = clipped_quantile(state.sums.curvature, quantile, *bounds, weights=counted, default=1)
    return found._replace(value=state.variant.gamma(found.value))


def newton_step(state: CtagdState, params: Tree, rate: jax.Array, length: jax.Array) -> Tree:
    """−η₂·g̃/Ĥ, or as much of it as the variant takes."""
    whole = jax.tree.map(
        lambda g, h: trees.saturate(-like(rate, g) * g / h), state.sums.gradient, state.curvature()
    )
    return state.variant.limited(whole, params, state.sums, length)
