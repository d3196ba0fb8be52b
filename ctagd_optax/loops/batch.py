"""A training step that gives STORM its shared sample."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import extra_arguments, states
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.trees import Tree

_OUR_FLAGS = ("same_sample", "end_of_epoch")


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
        return in_place(is_wanted, repeat, result)
    return repeat(result) if is_wanted else result


def apply_gradient(
    tx: optax.GradientTransformation,
    grads: Tree,
    params: Tree,
    opt_state: optax.OptState,
    same_sample: ArrayLike,
    **extra: Any,
) -> tuple[Tree, optax.OptState]:
    if samplers(opt_state):
        extra["same_sample"] = same_sample
    flags = [name for name in _OUR_FLAGS if name in extra]
    for name in flags:
        opt_state = states.with_field(opt_state, name, jnp.asarray(extra[name], bool))
    updates, opt_state = extra_arguments.update(tx, grads, opt_state, params, **extra)
    for name in flags:
        opt_state = states.with_field(opt_state, name, None)
    return optax.apply_updates(params, updates), opt_state


def samplers(opt_state: optax.OptState) -> list[Any]:
    """The `samples` of each method that asks for particular ones."""
    return [state.samples for _, state in states.find(opt_state, states.has("samples"))]


def wants_repeat(opt_state: optax.OptState) -> Any:
    return functools.reduce(operator.or_, (each.is_repeat for each in samplers(opt_state)), False)


def _traced_once(grad_fn: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
    """`jit` keeps the trace. The wrapper keeps it from outliving the step, with its closure."""
    return jax.jit(lambda params: grad_fn(params))


def refuse_accumulation(opt_state: optax.OptState) -> None:
    accumulators = states.find(opt_state, lambda node: isinstance(node, optax.MultiStepsState))
    if any(samplers(state) for _, state in accumulators):
        raise ValueError(
            "`optax.MultiSteps` around a STORM method would split STORM's pair over different "
            "batches. Remove it, and accumulate the micro-batches inside `grad_fn`."
        )
