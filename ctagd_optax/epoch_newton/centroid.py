"""Centroid Newton: an epoch step whose curvature estimate survives minibatch noise."""

import functools

import optax
from jax.typing import ArrayLike

from ctagd_optax.averaging.average import MOMENTUM
from ctagd_optax.averaging.averaged import check_weight_power
from ctagd_optax.common import checks
from ctagd_optax.epoch_newton.centroid_step import (
    TRUST_RADIUS,
    WEIGHT_POWER,
    RegressionState,
    Settings,
    step,
)
from ctagd_optax.epoch_newton.wrapper import epoch_method


def centroid_newton(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike = 200,
    *,
    newton_rate: optax.ScalarOrSchedule = 1.0,
    trust_radius: ArrayLike = TRUST_RADIUS,
    weight_power: ArrayLike = WEIGHT_POWER,
    momentum: ArrayLike = MOMENTUM,
) -> optax.GradientTransformationExtraArgs:
    """The default CT-AGD without its factor on the rate: `averaged`, and a Newton step per epoch.

    Per coordinate, it regresses the gradient on the weight over the epoch. The slope is the
    curvature Ĥ, and the mean gradient ḡ is the gradient at the mean weight θ̄, so the epoch's last
    update moves to θ̄ − η₂·ḡ/Ĥ if the fit is exact. Under noise it goes a share of the way, on a
    network hardly any. **Evaluate and save `eval_params(opt_state, params)`**, after any update.

    `update(..., end_of_epoch=flag)` ends the epoch now, for loaders whose length varies.

    Args:
        base: The optimizer. It gets any extra arguments.
        steps_per_epoch: T, the updates between two Newton steps. It need not be a pass.
        newton_rate: η₂, a number or a schedule over updates. With 0, this is `averaged`.
        trust_radius: The longest ḡ/Ĥ, in standard deviations of the weight over the epoch.
        weight_power: In the regression, step t has a weight of (t + 1)**`weight_power`.
        momentum: The outer momentum, which is `averaged`'s `pull`; 0.99 at most counts.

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
    check_weight_power(weight_power)
    checks.fraction("momentum", momentum)
    settings = Settings(trust_radius, weight_power, momentum)
    return epoch_method(
        base,
        steps_per_epoch,
        newton_rate,
        functools.partial(RegressionState.start, settings=settings),
        functools.partial(step, settings=settings),
    )
