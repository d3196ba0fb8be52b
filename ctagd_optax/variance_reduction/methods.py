"""Adaptive variance reduction as Optax transformations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, extra_arguments, trees
from ctagd_optax.common.checks import Variant
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction import algorithm_1, algorithm_2, practical
from ctagd_optax.variance_reduction.samples import Key, check_key

Mask = Tree | Callable[[Tree], Tree]


def adaptive_vr(
    budget: int,
    key: Key,
    *,
    step_scale: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    direction: optax.GradientTransformation | None = None,
    variant: Variant = "practical",
) -> optax.GradientTransformationExtraArgs:
    """Tuning-free variance reduction for a known number of gradients (Algorithm 1).

    By default it finds its own rate, takes steps with momentum, changes to STORM if a trial shows
    that a sample's noise cancels (see `batch_step`), and averages its path.

    One update is one gradient, at `params`. Once it is done, `params` is the answer and every
    update is zero; before that, use `eval_params`. It comes last in a chain, but for projections.

    Args:
        budget: T, the number of updates, as a Python int of at least 6. A state that is done goes
            on under a larger one.
        key: An int or a random key, for `sample_key` and the paper's random iterates.
        step_scale: Multiplies every step length; a number, or a schedule over updates.
        weight_decay: Decoupled, and multiplied by the rate that it finds, as in `optax.adamw`.
        mask: The leaves to decay, as in `optax.adamw`.
        direction: Any `scale_by_...` transformation; for a network, try `scale_by_eigentune()`.
            The default is like Adam's.
        variant: `"paper"` takes steps of fixed lengths and returns a random iterate, with no
            `weight_decay` or `direction`. Only it has the guarantee: E‖∇f‖ is O(T^(−1/4)) for a
            smooth loss, O(T^(−1/3)) if the gradients are smooth in mean square and STORM's two
            share a sample, and O(T^(−1/2)) without noise.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return x - 1000 + 100 * jax.random.normal(key, x.shape)
        >>> result = co.minimize(grad_fn, jnp.zeros(2), co.adaptive_vr(2000, key=0), 2000)
        >>> bool(abs(result.params - 1000).max() < 20)
        True

    References:
        Jiang, Wang and Li, "Adaptive Variance Reduction without Knowing Oracle Smoothness",
        https://arxiv.org/abs/2610.13799.
    """
    checks.static_count("budget", budget, minimum=6)
    _check(key, step_scale, weight_decay, direction, variant)
    if variant == "practical":
        return _practical(int(budget), key, step_scale, weight_decay, mask, direction)
    start = functools.partial(algorithm_1.Algorithm1State.start, key=key, budget=int(budget))
    return _method(start, lambda *x: algorithm_1.step(*x[:-1], budget=int(budget)), step_scale)


def anytime_vr(
    key: Key,
    *,
    step_scale: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    direction: optax.GradientTransformation | None = None,
    variant: Variant = "practical",
) -> optax.GradientTransformationExtraArgs:
    """Tuning-free variance reduction that needs no budget (Algorithm 2).

    One update is one gradient, at `params`, which is often not the answer: **always evaluate and
    save `eval_params(opt_state, params)`**. It comes last in a chain, but for projections. The
    arguments not listed here are those of `adaptive_vr`.

    Args:
        variant: `"paper"` runs STORM and AdaGrad-Norm side by side, and reports a random iterate
            from the first half of the run. Only it has a guarantee. `"practical"` is
            `adaptive_vr` with no end, and so with no final decay.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return x - 1 + jax.random.normal(key, x.shape)
        >>> result = co.minimize(grad_fn, jnp.zeros(2), co.anytime_vr(key=0), 2000)
        >>> bool(abs(result.params - 1).max() < 0.2)
        True

    References:
        Jiang, Wang and Li, "Adaptive Variance Reduction without Knowing Oracle Smoothness",
        https://arxiv.org/abs/2610.13799.
    """
    _check(key, step_scale, weight_decay, direction, variant)
    if variant == "practical":
        return _practical(None, key, step_scale, weight_decay, mask, direction)
    start = functools.partial(algorithm_2.Algorithm2State.start, key=key)
    return _method(start, lambda *x: algorithm_2.step(*x[:-1]), step_scale)


def _check(key: Key, step_scale: Any, weight_decay: Any, direction: Any, variant: Variant) -> None:
    check_key(key)
    checks.rate("step_scale", step_scale, _check_step_scale)
    checks.rate("weight_decay", weight_decay)
    checks.option("variant", variant, Variant)
    if variant == "paper":
        checks.number("weight_decay", weight_decay, "0 in the paper's variant", lambda x: x == 0)
        if direction is not None:
            raise ValueError(f"`direction` must be None in the paper's variant, got {direction!r}.")
    elif direction is not None:
        checks.optimizer("direction", direction, "optax.scale_by_adam()")


def _check_step_scale(name: str, value: ArrayLike) -> None:
    """An array may be 0: that is how `optax.inject_hyperparams` passes the start of a warm-up."""
    (checks.non_negative if isinstance(value, jax.Array) else checks.positive)(name, value)


def _practical(
    budget: int | None, key: Key, step_scale: Any, weight_decay: Any, mask: Mask, direction: Any
) -> optax.GradientTransformationExtraArgs:
    def step(
        state: Any, grads: Tree, params: Tree, scale: ArrayLike, same_sample: ArrayLike, extra: Any
    ) -> tuple[Tree, Any]:
        if (state.mean_squares if direction else state.direction) is not None:
            raise ValueError(
                "The optimizer state was made with another `direction`: keep the one that `init` "
                "had, or call `init` again."
            )
        rate = trees.value_at(weight_decay, state.samples.gradients)
        flags = True if mask is None else mask(params) if callable(mask) else mask
        decays = jax.tree.map(lambda flag: flag * rate, jax.tree.broadcast(flags, params))
        settings = practical.Settings(scale, same_sample, decays)
        return practical.step(state, grads, params, settings, budget, direction, extra)

    start = practical.TuningFreeState.start
    return _method(lambda params: start(params, key, budget, direction), step, step_scale)


def _method(
    start: Callable[[Tree], Any], step: Callable[..., tuple[Tree, Any]], step_scale: Any
) -> optax.GradientTransformationExtraArgs:
    def init(params: Tree) -> Any:
        checks.real_leaves("params", params)
        return start(params)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.buffer)
        same_sample = extra_arguments.flag(state, "same_sample", extra, default=True)
        scale = trees.value_at(step_scale, state.samples.gradients)
        return step(state, updates, params, scale, same_sample, extra)

    return optax.GradientTransformationExtraArgs(init, update)
