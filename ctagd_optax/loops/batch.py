"""A training step that gives STORM its shared sample."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common.branching import when
from ctagd_optax.common.trees import Tree
from ctagd_optax.state_search import WITH_SAMPLES, find


def batch_step(
    tx: optax.GradientTransformation,
    grad_fn: Callable[[Tree], Any],
    params: Tree,
    opt_state: optax.OptState,
    *,
    has_aux: bool = False,
    **extra: Any,
) -> tuple[Any, ...]:
    """All the work that `tx` wants on one batch: one update, and a second if STORM asks.

    Both gradients come from `grad_fn` and pass through the whole chain, so dropout masks, `pmean`
    and weight decay cannot differ between them. It works for any Optax optimizer.

    Args:
        tx: The optimizer.
        grad_fn: From params to the gradient on this batch, or to `(gradient, aux)`.
        params: The current params.
        opt_state: The state of `tx`.
        has_aux: Whether `grad_fn` returns `(gradient, aux)`, as `jax.grad(has_aux=True)` does.
        **extra: Passed on to `tx.update`.

    Returns:
        `(params, opt_state)`, and the last `aux` if there is one.

    Examples:
        >>> import jax, jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.anytime_vr(key=0), jnp.zeros(2)
        >>> @jax.jit
        ... def train(params, state, batch):
        ...     return co.batch_step(tx, lambda p: p - batch.mean(0), params, state)
        >>> state = tx.init(params)
        >>> for batch in 3 + jax.random.normal(jax.random.key(0), (500, 8, 2)):
        ...     params, state = train(params, state, batch)
        >>> print(co.eval_params(state, params).round())
        [3. 3.]
    """
    refuse_accumulation(opt_state)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, opt_state))):
        grad_fn = _traced_once(grad_fn)

    def update(carry: tuple[Any, ...], same_sample: ArrayLike) -> tuple[Any, ...]:
        params, opt_state = carry[:2]
        grads, *aux = grad_fn(params) if has_aux else (grad_fn(params),)
        return *apply_gradient(tx, grads, params, opt_state, same_sample, **extra), *aux

    # A pair that is still open cannot be closed on this batch. A constant `False` would say so too,
    # but XLA hoists the work out of a step that it knows will never run.
    result = update((params, opt_state), same_sample=jnp.logical_not(wants_repeat(opt_state)))
    is_wanted = wants_repeat(result[1])
    repeat = functools.partial(update, same_sample=True)
    if isinstance(is_wanted, jax.core.Tracer):
        return when(is_wanted, repeat, result)
    return repeat(result) if is_wanted else result


def apply_gradient(
    tx: optax.GradientTransformation,
    grads: Tree,
    params: Tree,
    opt_state: optax.OptState,
    same_sample: ArrayLike,
    **extra: Any,
) -> tuple[Tree, optax.OptState]:
    if find(opt_state, WITH_SAMPLES):
        extra["same_sample"] = same_sample
    updates, opt_state = optax.with_extra_args_support(tx).update(grads, opt_state, params, **extra)
    return optax.apply_updates(params, updates), opt_state


def wants_repeat(opt_state: optax.OptState) -> Any:
    flags = (found.state.samples.is_repeat for found in find(opt_state, WITH_SAMPLES))
    return functools.reduce(operator.or_, flags, False)


def _traced_once(grad_fn: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
    """`jit` keeps the trace. The wrapper keeps it from outliving the step, with its closure."""
    return jax.jit(lambda params: grad_fn(params))


def refuse_accumulation(opt_state: optax.OptState) -> None:
    if any(find(found.state, WITH_SAMPLES) for found in find(opt_state, (optax.MultiStepsState,))):
        raise ValueError(
            "`optax.MultiSteps` around a STORM method would split STORM's pair over different "
            "batches. Remove it, and accumulate the micro-batches inside `grad_fn`."
        )
