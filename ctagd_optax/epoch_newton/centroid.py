"""Centroid Newton: an epoch step whose curvature estimate survives minibatch noise."""

import functools

import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks
from ctagd_optax.epoch_newton.centroid_step import CentroidNewtonState, Settings, step
from ctagd_optax.epoch_newton.wrapper import epoch_method


def centroid_newton(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike,
    *,
    newton_rate: optax.ScalarOrSchedule = 1.0,
    trust_radius: ArrayLike = 3.0,
    weight_power: ArrayLike = 2.0,
    momentum: ArrayLike = 0.8,
    momentum_half_life: ArrayLike = 10.0,
) -> optax.GradientTransformationExtraArgs:
    """Ends each epoch of any Optax optimizer with a Newton step from the epoch's centroid.

    Per coordinate, it regresses the gradient on the weight over the epoch. The slope is the
    curvature Ĥ, and the mean gradient ḡ is the gradient at the mean weight θ̄, so the epoch's last
    update moves to θ̄ − η₂·ḡ/Ĥ. That is the answer, which `eval_params` also gives in mid-epoch.

    Under noise the Newton step shrinks as the fit worsens, on a network to almost nothing, and two
    updates later it leaps back to the last iterate, plus `momentum` times the change in the
    answer. While the gradients are neither noisy nor fitted exactly, the base is left alone.

    `update(..., end_of_epoch=flag)` ends the epoch now, for loaders whose length varies.

    Args:
        base: The optimizer that takes the other steps, unchanged. It sees every gradient.
        steps_per_epoch: T, the number of updates in an epoch, or in the longest one.
        newton_rate: η₂, a number or a schedule over updates. With 0, the answer is an average.
        trust_radius: The longest ḡ/Ĥ, in standard deviations of the weight over the epoch.
        weight_power: Step t has the weight (t + 1)**`weight_power`. With 0, `curvature` is more
            accurate, but the answer lags early in a run.
        momentum: The share of the last change in the answer that a leap adds, at first.
        momentum_half_life: The epochs until that share has halved. It keeps falling like
            1/epochs, since momentum raises the noise in a run that has settled.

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
    checks.number("weight_power", weight_power, "a number from 0 to 3", lambda x: 0 <= x <= 3)
    checks.fraction("momentum", momentum)
    checks.number("momentum_half_life", momentum_half_life, "a number above 0", lambda x: x > 0)
    settings = Settings(steps_per_epoch, trust_radius, weight_power, momentum, momentum_half_life)
    return epoch_method(
        base,
        steps_per_epoch,
        newton_rate,
        functools.partial(CentroidNewtonState.start, settings=settings),
        functools.partial(step, settings=settings),
    )
