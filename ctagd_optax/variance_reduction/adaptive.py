"""Algorithm 1: adaptive variance reduction for a known budget."""

from typing import Any

import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks
from ctagd_optax.common.checks import Variant
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.adaptive_step import AdaptiveState, step
from ctagd_optax.variance_reduction.budget_plan import Plan
from ctagd_optax.variance_reduction.samples import Key, check_key


def adaptive_vr(
    budget: int, key: Key, *, step_scale: ArrayLike = 1.0, variant: Variant = "practical"
) -> optax.GradientTransformationExtraArgs:
    """Tuning-free variance reduction for a known number of gradients (Algorithm 1).

    It takes normalized gradient steps until it detects noise, then normalized momentum, then
    normalized STORM, and ends by validating a few candidates and moving to the best. The answer's
    E‖∇f‖ is O(T^(−1/4)) for a smooth loss, O(T^(−1/3)) if the gradients are smooth in mean square
    and STORM's two share a sample (see `batch_step`), and O(T^(−1/2)) without noise.

    One update is one gradient, at `params`. Once it is done, `params` is the answer and every
    update is zero; before that, use `eval_params`. It comes last in a chain, but for projections.

    Args:
        budget: T, the number of updates, as a Python int of at least 6.
        key: An int or a random key, for the reservoirs and `sample_key`.
        step_scale: Multiplies every step length.
        variant: `"paper"` returns a random iterate and may leave a quarter of the budget unspent.
            `"practical"` has the same rates, spends it all and prefers an average of the iterates.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax, jax.numpy as jnp, ctagd_optax as co
        >>> def grad_fn(x, key):
        ...     return x - 1 + jax.random.normal(key, x.shape)
        >>> result = co.minimize(grad_fn, jnp.zeros(2), co.adaptive_vr(2000, key=0), 2000)
        >>> bool(abs(result.params - 1).max() < 0.2)
        True

    References:
        Jiang, Wang and Li, "Adaptive Variance Reduction without Knowing Oracle Smoothness",
        https://arxiv.org/abs/2610.13799.
    """
    checks.static_count("budget", budget, minimum=6)
    check_key(key)
    checks.positive("step_scale", step_scale)
    checks.option("variant", variant, Variant)
    plan = Plan.paper(int(budget))
    if variant == "practical":
        plan = plan.made_practical()

    def init(params: Tree) -> AdaptiveState:
        checks.real_leaves("params", params)
        return AdaptiveState.start(params, key, plan)

    def update(
        updates: Tree, state: Any, params: Tree = None, *, same_sample: ArrayLike = True, **_: Any
    ) -> tuple[Tree, AdaptiveState]:
        checks.update_arguments(updates, params, state.average)
        return step(state, updates, params, step_scale, same_sample, plan)

    return optax.GradientTransformationExtraArgs(init, update)
