"""CT-AGD: curvature-tuned accelerated gradient descent."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.checks import Variant
from ctagd_optax.common.ordering import settled
from ctagd_optax.common.trees import Tree
from ctagd_optax.epoch_newton import centroid_step, paper_step
from ctagd_optax.epoch_newton.factor import Bounds
from ctagd_optax.epoch_newton.wrapper import epoch_method

Gradient = Literal["average", "last"]

NEWTON_RATES = {"paper": 0.5, "practical": 1.0}
MIN_CURVATURE = 0.3
MAX_CURVATURE = 1e3
QUANTILE = 0.1
EPS = 1e-8


def curvature_tuned(
    base: optax.GradientTransformation,
    steps_per_epoch: ArrayLike,
    *,
    newton_rate: optax.ScalarOrSchedule | None = None,
    min_curvature: ArrayLike = MIN_CURVATURE,
    max_curvature: ArrayLike = MAX_CURVATURE,
    quantile: ArrayLike = QUANTILE,
    eps: ArrayLike = EPS,
    gradient: Gradient = "average",
    variant: Variant = "practical",
) -> optax.GradientTransformationExtraArgs:
    """CT-AGD over any Optax optimizer.

    Over an epoch it estimates a diagonal curvature Ĥ. The epoch ends with a Newton step, and the
    next one divides the base's updates by γ_t, which moves linearly from the ω-quantile of Ĥ to 1.
    By default it averages the weights too: **evaluate and save `eval_params(opt_state, params)`**,
    which is better than `params`.

    `update(..., end_of_epoch=flag)` ends the epoch now, for loaders whose length varies.

    Args:
        base: The optimizer to speed up. It is given every update, and any extra arguments.
        steps_per_epoch: T, the number of updates in an epoch, or in the longest one.
        newton_rate: η₂, a number or a schedule over updates; 1 by default, and 0.5 as published.
        min_curvature: λ_min. The base's rate is multiplied by at most 1/λ_min.
        max_curvature: λ_max. The default variant applies both bounds to γ alone.
        quantile: ω, taken over all parameters.
        eps: ε, as published: a coordinate that moved no more than this gives no secant.
        gradient: g̃, as published: the epoch's `"average"` gradient (weighted by t) or its `"last"`.
        variant: `"paper"` is the published formula, which averages secants and can ruin a run that
            the base trains well. `"practical"` is `centroid_newton` with the factor 1/γ_t.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> tx = co.curvature_tuned(optax.adam(1e-2), steps_per_epoch=10)
        >>> hessian, params = jnp.array([1.0, 5.0]), jnp.ones(2)
        >>> state = tx.init(params)
        >>> for _ in range(10):
        ...     updates, state = tx.update(hessian * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(co.curvature(state, params).round(2))
        [1. 5.]

    References:
        Graca, Silveira, Oliveira and Liu, "Accelerated Gradient Descent for Faster Convergence
        with Minimal Overhead", https://arxiv.org/abs/2605.16017. The defaults are our own.
    """
    checks.positive("min_curvature", min_curvature)
    checks.number("max_curvature", max_curvature, "a number above 0", lambda x: x > 0)
    checks.at_most("min_curvature", min_curvature, "max_curvature", max_curvature)
    checks.fraction("quantile", quantile)
    checks.non_negative("eps", eps)
    checks.option("gradient", gradient, Gradient)
    checks.option("variant", variant, Variant)
    bounds = Bounds(quantile, min_curvature, max_curvature)
    start: Any
    if variant == "paper":
        start = functools.partial(paper_step.PaperState.start, bounds=bounds)
        averages = gradient == "average"
        step: Any = functools.partial(paper_step.step, bounds=bounds, eps=eps, averages=averages)
    else:
        settings = centroid_step.Settings(bounds=bounds)
        start = functools.partial(centroid_step.RegressionState.start, settings=settings)
        step = functools.partial(centroid_step.step, settings=settings)
    rate = NEWTON_RATES[variant] if newton_rate is None else newton_rate
    return epoch_method(base, steps_per_epoch, rate, start, step)


def ctagd(
    learning_rate: optax.ScalarOrSchedule,
    steps_per_epoch: ArrayLike,
    *,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    newton_rate: optax.ScalarOrSchedule | None = None,
    min_curvature: ArrayLike = MIN_CURVATURE,
    max_curvature: ArrayLike = MAX_CURVATURE,
    quantile: ArrayLike = QUANTILE,
    eps: ArrayLike = EPS,
    gradient: Gradient = "average",
    variant: Variant = "practical",
) -> optax.GradientTransformationExtraArgs:
    """CT-AGD over SGD. A non-finite gradient is counted and dropped.

    The arguments not listed here are those of `curvature_tuned`.

    Args:
        learning_rate: η₁, a number or a schedule. Use the rate that suits `optax.sgd`.
        steps_per_epoch: T, the number of updates in an epoch, or in the longest one.
        momentum: As in `optax.sgd`.
        nesterov: As in `optax.sgd`.
        weight_decay: An L2 term. It is added to the gradient first, so it is part of Ĥ.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> tx = co.ctagd(0.1, 3, newton_rate=1.0, gradient="last", variant="paper")
        >>> hessian, params = jnp.array([0.5, 4.0]), jnp.ones(2)
        >>> state = tx.init(params)
        >>> for _ in range(3):
        ...     updates, state = tx.update(hessian * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(abs(params).max() < 1e-5)
        True
    """
    checks.rate("learning_rate", learning_rate)
    checks.rate("weight_decay", weight_decay)
    if momentum is not None:
        checks.fraction("momentum", momentum)
    tuned = curvature_tuned(
        _sgd(learning_rate, momentum, nesterov),
        steps_per_epoch,
        newton_rate=newton_rate,
        min_curvature=min_curvature,
        max_curvature=max_curvature,
        quantile=quantile,
        eps=eps,
        gradient=gradient,
        variant=variant,
    )
    # Adding 0·params would cost a pass over the params in every reader of the gradient.
    has_no_decay = isinstance(weight_decay, int | float) and weight_decay == 0
    decay = optax.identity() if has_no_decay else optax.add_decayed_weights(weight_decay)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state[1].buffer)  # Before the decay trips on them.
        updates, decayed = decay.update(updates, state[0], params)
        is_finite = _all_finite(updates)
        steps, new = tuned.update(updates, state[1], params, **extra, is_finite=is_finite)
        # `new.drops` says the same, but waiting for it would take another pass over memory.
        return state[1].drops.after(is_finite).or_nan(steps), (decayed, new)

    return optax.GradientTransformationExtraArgs(optax.chain(decay, tuned).init, update)


def _sgd(
    rate: optax.ScalarOrSchedule, momentum: Any, nesterov: bool
) -> optax.GradientTransformation:
    """`optax.sgd` with a wide momentum. On a non-finite gradient, only its schedule moves."""

    def init(params: Tree) -> Any:
        return optax.sgd(rate, momentum, nesterov).init(trees.new_buffer(params))

    def update(updates: Tree, state: Any, params: Tree, is_finite: jax.Array) -> tuple[Tree, Any]:
        kept = None if momentum is None else jnp.where(is_finite, momentum, 1.0)
        usable = trees.zero_unless(is_finite, trees.widen(updates))
        traced, trace = usable, state[0]
        if kept is not None:
            trace = settled(optax.tree.cast_like(optax.trace(kept).update(usable, trace)[1], trace))
            traced = optax.tree.add_scale(usable, kept, trace.trace) if nesterov else trace.trace
        steps, schedule = optax.scale_by_learning_rate(rate).update(traced, state[1])
        return trees.zero_unless(is_finite, steps), (trace, schedule)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


_all_finite = jax.jit(norms.all_finite)
