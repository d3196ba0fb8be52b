"""Eigentune as Optax transformations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from ctagd_optax.common import checks, trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.eigenbasis import placement
from ctagd_optax.eigenbasis.axes import PerLeaf, check_stacked_axes, leaf_axes
from ctagd_optax.eigenbasis.layout import Form, Layout
from ctagd_optax.eigenbasis.means import Settings
from ctagd_optax.eigenbasis.state import EigentuneState
from ctagd_optax.eigenbasis.step import step

B1, B2, B3 = 0.6, 0.999, 0.96
EPS = 1e-8
SLOW_WEIGHT = 1.0
CURVATURE_POWER = 0.5
TURN_EVERY = 32
LONGEST_IN_16_BITS = 0.99  # With a longer decay, a mean rounds its changes away.


def scale_by_eigentune(
    *,
    b1: ArrayLike = B1,
    b2: ArrayLike = B2,
    b3: ArrayLike = B3,
    eps: ArrayLike = EPS,
    slow_weight: ArrayLike = SLOW_WEIGHT,
    curvature_power: ArrayLike = CURVATURE_POWER,
    turn_every: ArrayLike = TURN_EVERY,
    mu_dtype: DTypeLike | None = None,
    stacked_axes: PerLeaf = None,
    axes: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """Eigentune's direction, for a chain that goes on to `optax.scale_by_learning_rate`.

    It whitens a momentum in the eigenbases of each layer's gradient covariance, and gives flatter
    layers and directions longer steps. No row or column of a direction has an RMS over 1. A
    non-finite gradient is counted and gives zeros.

    Args:
        b1: The decay of the short momentum, at most 0.99.
        b2: The longest decay of the gradient's scale, whose memory grows with the run.
        b3: The decay of the long momentum, and of the mean weights that curvature is measured from.
        eps: Added to the gradient's RMS, as in `optax.adamw`.
        slow_weight: The weight of the long momentum beside the short one.
        curvature_power: How far steps follow the measured curvature; 0 turns that off.
        turn_every: The updates between two turns of the bases. The gap starts at 1, and grows to
            this by 1 in every 40 updates. From 8 on it is rounded down to a multiple of 8.
        mu_dtype: That of the long momentum, as in `optax.adamw`. 16 bits need `b3` of at most 0.99.
        stacked_axes: How many leading axes of a leaf count layers, as under `scan`: a number, a
            prefix of the params' tree, or a function from the params to one. `None` is a guess
            from the leaf's path and shape.
        axes: In the same forms, a letter for each axis of a leaf, as `leaf_axes` gives them. Lower
            case turns a basis off. `None` leaves a leaf to `stacked_axes`.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.scale_by_eigentune(), jnp.zeros(2)
        >>> print(tx.update(jnp.array([300.0, -0.4]), tx.init(params), params)[0].round(2))
        [ 1. -1.]
    """
    for name, value in (("b1", b1), ("b2", b2), ("b3", b3)):
        checks.decay(name, value)
    _check_rounding("b1", b1, "the short momentum")
    if mu_dtype is not None and not jnp.issubdtype(mu_dtype, jnp.floating):
        raise ValueError(f"`mu_dtype` must be a floating-point dtype, got {mu_dtype!r}.")
    if mu_dtype is not None and jnp.finfo(mu_dtype).bits < 32:
        _check_rounding("b3", b3, "this `mu_dtype`")
    checks.non_negative("eps", eps)
    checks.non_negative("slow_weight", slow_weight)
    checks.fraction("curvature_power", curvature_power)
    checks.count("turn_every", turn_every, minimum=1)
    check_stacked_axes(stacked_axes)
    settings = Settings(b1, b2, b3, eps, slow_weight, curvature_power, turn_every)

    def forms_of(params: Tree) -> Tree:
        letters = leaf_axes(params, stacked_axes=stacked_axes, axes=axes)
        return jax.tree.map(Form.of, *placement.unboxed((params, letters)))

    def init(params: Tree) -> EigentuneState:
        checks.real_leaves("params", params)
        return EigentuneState.start(params, forms_of(params), mu_dtype)

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        _check_state(state)
        checks.update_arguments(placement.unboxed(updates), placement.unboxed(params), state.buffer)
        if odd := set(Layout.of(forms_of(params)).leaves) - set(Layout.of(state.forms).leaves):
            raise ValueError(
                f"The optimizer state was not made for {min(odd)}: keep the `stacked_axes`, the "
                "`axes` and the precision that `init` had, or call `init` again."
            )
        return step(state, updates, params, settings)

    return optax.GradientTransformationExtraArgs(init, update)


def eigentune(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Tree | Callable[[Tree], Tree] = None,
    b1: ArrayLike = B1,
    b2: ArrayLike = B2,
    b3: ArrayLike = B3,
    eps: ArrayLike = EPS,
    slow_weight: ArrayLike = SLOW_WEIGHT,
    curvature_power: ArrayLike = CURVATURE_POWER,
    turn_every: ArrayLike = TURN_EVERY,
    mu_dtype: DTypeLike | None = None,
    stacked_axes: PerLeaf = None,
    axes: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """Curvature tuning in each layer's eigenbasis, in place of `optax.adamw`.

    `params` is the answer. A non-finite gradient is counted and changes nothing. The arguments not
    listed here are those of `scale_by_eigentune`; the benchmarks leave them as they are.

    Args:
        learning_rate: A number or a schedule. Start from the rate that suits AdamW.
        weight_decay: Decoupled and multiplied by the rate, as in `optax.adamw`.
        mask: The leaves to decay, as in `optax.adamw`.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> tx = co.eigentune(optax.linear_schedule(0.1, 0, 200))
        >>> result = co.minimize(lambda w, key: w - jnp.eye(2), jnp.ones((2, 2)), tx, steps=200)
        >>> print(abs(result.params).round(2))
        [[1. 0.]
         [0. 1.]]
    """
    checks.rate("learning_rate", learning_rate)
    checks.rate("weight_decay", weight_decay)
    chain = optax.chain(
        scale_by_eigentune(
            b1=b1,
            b2=b2,
            b3=b3,
            eps=eps,
            slow_weight=slow_weight,
            curvature_power=curvature_power,
            turn_every=turn_every,
            mu_dtype=mu_dtype,
            stacked_axes=stacked_axes,
            axes=axes,
        ),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        _check_state(state[0] if type(state) in (tuple, list) and state else state)
        steps, (scaled, *schedules) = chain.update(updates, state, params)

        def kept(step: jax.Array) -> jax.Array:
            drops = placement.beside(scaled.drops, step)
            return drops.or_nan(jnp.where(drops.in_a_row > 0, 0, step))

        schedules = optax.tree.where(scaled.drops.in_a_row > 0, list(state[1:]), schedules)
        return trees.as_updates(jax.tree.map(kept, steps), updates, params), (scaled, *schedules)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def _check_rounding(name: str, decay: ArrayLike, holder: str) -> None:
    allowed = f"at most {LONGEST_IN_16_BITS}, since {holder} has 16 bits"
    checks.number(name, decay, allowed, lambda x: x <= LONGEST_IN_16_BITS + 1e-7)


def _check_state(state: Any) -> None:
    if not isinstance(state, EigentuneState):
        raise ValueError(
            f"Eigentune was given another optimizer's state, a {type(state).__name__}. Call its "
            "`init(params)`: the params carry over, and the state does not."
        )
