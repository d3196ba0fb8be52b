"""Centroid Newton: an epoch step whose curvature estimate survives minibatch noise."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree, like
from ctagd_optax.epoch_newton.clock import EpochClock
from ctagd_optax.epoch_newton.regression import Regression
from ctagd_optax.epoch_newton.wrapper import epoch_method


class CentroidNewtonState(NamedTuple):
    """State of `centroid_newton`."""

    clock: EpochClock
    regression: Regression
    newton_norm: jax.Array  # Of the last epoch's move, from its last iterate.
    newton_rate: jax.Array  # The settings are kept for `eval_params` and `curvature`.
    trust_radius: jax.Array
    base: optax.OptState

    @property
    def buffer(self) -> Tree:
        return self.regression.centroid

    def answer(self) -> tuple[jax.Array, Tree]:
        point = self.regression.newton_point(self.newton_rate, self.trust_radius)
        return self.regression.total_weight > 0, point

    def curvature(self) -> Tree:
        return self.regression.curvature(self.trust_radius)

    def diagnostics(self) -> dict[str, jax.Array]:
        one = jnp.ones_like(self.newton_norm)  # So that one logger serves every epoch method.
        scalars = {"gamma": one, "rate_multiplier": one, "newton_norm": self.newton_norm}
        return scalars | self.clock.diagnostics()


def centroid_newton(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike,
    *,
    newton_rate: optax.ScalarOrSchedule = 1.0,
    trust_radius: ArrayLike = 3.0,
) -> optax.GradientTransformationExtraArgs:
    """Ends each epoch of any Optax optimizer with a Newton step from the epoch's centroid.

    Per coordinate, it regresses the gradient on the weight over the epoch. The slope is the
    curvature Ĥ, and the mean gradient ḡ is the gradient at the mean weight θ̄, so the epoch's last
    update moves to θ̄ − η₂·ḡ/Ĥ. That averages where the loss is sharp and extrapolates where it is
    flat. In mid-epoch, `eval_params` gives the point that it would move to.

    `update(..., end_of_epoch=flag)` ends the epoch now, for loaders whose length varies.

    Args:
        base: The optimizer that takes the other steps, unchanged. It sees every gradient.
        steps_per_epoch: T, the number of updates in an epoch, or in the longest one.
        newton_rate: η₂, a number or a schedule over updates. With 0, it only averages.
        trust_radius: The longest ḡ/Ĥ, in standard deviations of the weight over the epoch.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return 4 * x + jax.random.normal(key, x.shape)
        >>> tx = co.centroid_newton(optax.sgd(0.1), steps_per_epoch=5000)
        >>> result = co.minimize(grad_fn, jnp.ones(2), tx, steps=5000)
        >>> print(co.curvature(result.opt_state, result.params).round())
        [4. 4.]
    """
    checks.positive("trust_radius", trust_radius)

    def start(params: Tree, base_state: optax.OptState) -> CentroidNewtonState:
        scalar = functools.partial(jnp.array, dtype=trees.wide_dtype(params))
        return CentroidNewtonState(
            clock=EpochClock.start(),
            regression=Regression.start(params),
            newton_norm=scalar(0),
            newton_rate=scalar(0),
            trust_radius=scalar(trust_radius),
            base=base_state,
        )

    step = functools.partial(_step, trust_radius=trust_radius)
    return epoch_method(base, steps_per_epoch, newton_rate, start, step)


@jax.jit
def _step(
    state: CentroidNewtonState,
    grads: Tree,
    params: Tree,
    base_updates: Tree,
    newton_rate: ArrayLike,
    is_last: jax.Array,
    trust_radius: ArrayLike,
) -> tuple[Tree, CentroidNewtonState]:
    order = InOrder()
    rate, radius, t = (
        like(x, state.newton_norm) for x in (newton_rate, trust_radius, state.clock.step_in_epoch)
    )
    is_finite = norms.norm(grads).is_finite
    regression = state.regression.add(order, is_finite, grads, params, weight=(t + 1) ** 2)

    moves = is_last & (regression.total_weight > 0)
    target = order.when(
        moves,
        lambda centroid: regression._replace(centroid=centroid).newton_point(rate, radius),
        regression.centroid,
    )
    newton_norm = order.when(moves, lambda _: norms.distance(target, params), state.newton_norm)
    steps = jax.tree.map(
        lambda move, update: jnp.where(moves & order.finished, move, like(update, move)),
        trees.minus(target, params),
        base_updates,
    )
    total_weight = jnp.where(is_last, 0, regression.total_weight)
    return trees.as_updates(steps, grads, params), state._replace(
        clock=state.clock.tick(is_last, is_finite),
        regression=regression._replace(centroid=target, total_weight=total_weight),
        newton_norm=newton_norm,
        newton_rate=rate,
        trust_radius=radius,
    )
