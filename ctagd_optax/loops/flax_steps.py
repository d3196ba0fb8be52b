"""`batch_step` for Flax's two kinds of training state. Flax stays optional."""

from collections.abc import Callable
from typing import Any

import jax

from ctagd_optax.answers import FP8_SCALES, has_fp8_scales
from ctagd_optax.common.states import unwrapped
from ctagd_optax.common.trees import Tree
from ctagd_optax.loops.batch import batch_step


def train_state_step(
    state: Any, grad_fn: Callable[[Tree], Any], *, has_aux: bool = False, **extra: Any
) -> Any:
    """`batch_step` in place of `TrainState.apply_gradients`; `state.step` counts batches.

    Returns:
        The new `TrainState`, or `(state, aux)` if `grad_fn` returns `(gradient, aux)`.
    """
    has_scales = has_fp8_scales(state.params)

    def gradient(params: Tree) -> tuple[Tree, Any]:
        result = grad_fn({**state.params, "params": params} if has_scales else params)
        grads, aux = result if has_aux else (result, None)
        # The "gradient" of an FP8 scale is its next value.
        return (grads["params"], (aux, grads[FP8_SCALES])) if has_scales else (grads, (aux, None))

    trained = state.params["params"] if has_scales else state.params
    params, opt_state, (aux, scales) = batch_step(
        state.tx, gradient, trained, state.opt_state, has_aux=True, **extra
    )
    params = {"params": params, FP8_SCALES: scales} if has_scales else params
    state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
    return (state, aux) if has_aux else state


def nnx_step(
    model: Any,
    optimizer: Any,
    loss_fn: Callable[[Any], Any],
    *,
    has_aux: bool = False,
    **extra: Any,
) -> Any:
    """`batch_step` in place of `nnx.grad` and `nnx.Optimizer.update`; changes both in place.

    Every gradient starts from the model's state before the batch, so STORM's two see one dropout
    mask, and BatchNorm's statistics and the random streams advance once.

    Returns:
        The last result of `loss_fn(model)`: the loss, or `(loss, aux)` with `has_aux`.
    """
    from flax import nnx

    graph, variables, *rest = nnx.split(model, optimizer.wrt, ...)

    def loss(params: Tree) -> tuple[jax.Array, Any]:
        copy = nnx.merge(graph, _refilled(variables, params), *rest, copy=True)
        result = loss_fn(copy)
        changed = nnx.state(copy, nnx.Not(optimizer.wrt))
        return result[0] if has_aux else result, (result, changed)

    params, opt_state, (result, changed) = batch_step(
        optimizer.tx,
        jax.grad(loss, has_aux=True),
        unwrapped(variables),
        unwrapped(optimizer.opt_state),
        has_aux=True,
        **extra,
    )
    nnx.update(model, params, changed)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))
    optimizer.step[...] += 1
    return result


def _refilled(variables: Tree, arrays: Tree) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(variables), jax.tree.leaves(arrays))
