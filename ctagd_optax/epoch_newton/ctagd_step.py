"""CT-AGD's state and its update, in both variants."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton import secants
from ctagd_optax.epoch_newton.clock import EpochClock
from ctagd_optax.epoch_newton.quantile import Quantile, clipped_quantile
from ctagd_optax.epoch_newton.safeguards import SAMPLE_EVERY, Safeguards
from ctagd_optax.epoch_newton.secants import SecantSums


class Settings(NamedTuple):
    """The constant hyperparameters, any of which may be traced."""

    steps_per_epoch: ArrayLike
    min_curvature: ArrayLike
    max_curvature: ArrayLike
    quantile: ArrayLike
    eps: ArrayLike


class CurvatureTunedState(NamedTuple):
    """State of `curvature_tuned` and `ctagd`."""

    clock: EpochClock
    sums: SecantSums
    safeguards: Safeguards  # Unused by the paper's variant.
    gamma: Quantile  # γ, and the shares of the Ĥ that it came from.
    multiplier: jax.Array  # On the base's next update.
    newton_norm: jax.Array
    min_curvature: jax.Array  # The bounds are kept for `curvature`.
    max_curvature: jax.Array
    base: optax.OptState

    @classmethod
    def start(cls, params: Tree, base: optax.OptState, settings: Settings) -> "CurvatureTunedState":
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return cls(
            clock=EpochClock.start(),
            sums=SecantSums.start(params),
            safeguards=Safeguards.start(params),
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

    def curvature(self) -> Tree:
        """Ĥ."""

        def clip(mean: jax.Array) -> jax.Array:
            bounds = (self.min_curvature, self.max_curvature)
            return jnp.clip(mean, *(like(trees.leading(b, mean), mean) for b in bounds))

        return jax.tree.map(clip, self.sums.curvature)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {
            "gamma": self.gamma.value,
            "rate_multiplier": self.multiplier,
            "newton_norm": self.newton_norm,
            "share_at_min_curvature": self.gamma.share_at_lower,
            "share_at_max_curvature": self.gamma.share_at_upper,
            **self.clock.diagnostics(),
        }


@functools.partial(jax.jit, static_argnames=("practical", "average"))
def step(
    state: CurvatureTunedState,
    grads: Tree,
    params: Tree,
    base_updates: Tree,
    newton_rate: ArrayLike,
    is_last: jax.Array,
    *,
    settings: Settings,
    practical: bool,
    average: bool,
) -> tuple[Tree, CurvatureTunedState]:
    """One update, given the base optimizer's."""
    length, lower, upper, quantile, eps = (like(x, state.multiplier) for x in settings)
    state = state._replace(min_curvature=lower, max_curvature=trees.saturate(upper))
    t = like(state.clock.step_in_epoch, length)
    grad_norm = norms.norm_beside_base(grads)

    stride = SAMPLE_EVERY if practical else 1
    phase = state.clock.step_in_epoch % stride
    ends_secant = grad_norm.is_finite & state.sums.is_open & (phase == 1 % stride)
    starts_secant = grad_norm.is_finite & ((phase == 0) | ~state.sums.is_open)

    order = InOrder()
    safeguards = state.safeguards
    if practical:
        displacement = functools.partial(state.sums.displacement, params)
        safeguards = safeguards.observe(order, ends_secant, grads, grad_norm.value, displacement)
    sums = secants.accumulate(
        order,
        state.sums,
        grads,
        params,
        t=t,
        eps=eps,
        average=average,
        is_finite=grad_norm.is_finite,
        ends_secant=ends_secant,
        starts_secant=starts_secant,
    )
    state = state._replace(sums=sums, safeguards=safeguards)
    state = _end_epoch(order, is_last, state, like(newton_rate, length), quantile, practical)

    def combine(base_update: jax.Array, newton_step: jax.Array) -> jax.Array:
        first_order = like(base_update, newton_step) * like(state.multiplier, newton_step)
        last = newton_step + first_order if practical else newton_step
        return jnp.where(is_last & order.finished, last, first_order)

    steps = jax.tree.map(combine, base_updates, state.sums.gradient)

    clock = state.clock.tick(is_last, grad_norm.is_finite)
    gamma = state.gamma.value
    multiplier = 1 / (gamma - (gamma - 1) * like(clock.step_in_epoch, length) / length)
    if practical:
        multiplier = jnp.where(safeguards.steps_fall_short, multiplier, 1)
    return trees.as_updates(steps, grads, params), state._replace(
        clock=clock, multiplier=multiplier
    )


def _end_epoch(
    order: InOrder,
    is_last: jax.Array,
    state: CurvatureTunedState,
    newton_rate: jax.Array,
    quantile: jax.Array,
    practical: bool,
) -> CurvatureTunedState:
    """On the epoch's last update, finds the next γ and turns g̃ into the Newton step."""
    sums, safeguards = state.sums, state.safeguards

    def next_gamma(_: Quantile) -> Quantile:
        voters = sums.weight if practical else None
        bounds = state.min_curvature, state.max_curvature
        found = clipped_quantile(sums.curvature, quantile, *bounds, weights=voters, default=1)
        return found._replace(value=jnp.minimum(found.value, 1)) if practical else found

    def newton_step(gradient: jax.Array, curvature: jax.Array, weight: jax.Array) -> jax.Array:
        full = trees.saturate(-like(newton_rate, gradient) * gradient / curvature)
        return jnp.where(weight > 0 if practical else sums.is_open, full, 0)

    gamma = order.when(is_last, next_gamma, state.gamma)
    steps = order.when(
        is_last,
        lambda gradient: jax.tree.map(newton_step, gradient, state.curvature(), sums.weight),
        sums.gradient,
    )
    if practical:
        length = like(state.clock.step_in_epoch + 1, newton_rate)
        shares = order.when(
            is_last,
            lambda _: safeguards.newton_shares(steps, length),
            jnp.zeros_like(safeguards.travel),
        )
        steps = order.when(is_last, lambda full: trees.scale_leaves(shares, full), steps)
    newton_norm = order.when(is_last, lambda _: norms.norm(steps).value, state.newton_norm)
    return state._replace(
        sums=sums._replace(gradient=steps, is_open=sums.is_open & ~is_last),
        safeguards=safeguards._replace(travel=jnp.where(is_last, 0, safeguards.travel)),
        gamma=gamma,
        newton_norm=newton_norm,
    )
