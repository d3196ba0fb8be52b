"""The three paths of the variance-reduction methods, as optimizers of their own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.branching import InOrder
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction import rules
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import Key, Samples, check_key


class NormalizedMomentumState(NamedTuple):
    """State of `normalized_momentum`."""

    gradients: jax.Array
    dropped: jax.Array
    estimate: Tree

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.gradients, "dropped": self.dropped}


def normalized_momentum(
    learning_rate: optax.ScalarOrSchedule, beta: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Steps of length η along −v, where v = (1 − β)·v + β·g starts at the first gradient.

    Args:
        learning_rate: η, the length of a step over the whole tree; a number or a schedule.
        beta: β, the weight of the *new* gradient; a number or a schedule.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.normalized_momentum(0.5, beta=0.1), jnp.zeros(2)
        >>> print(tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)[0])
        [-0.3 -0.4]
    """
    checks.rate("learning_rate", learning_rate)
    checks.rate("beta", beta, checks.fraction)

    def init(params: Tree) -> NormalizedMomentumState:
        checks.real_leaves("params", params)
        return NormalizedMomentumState(
            trees.new_count(), trees.new_count(), trees.new_buffer(params)
        )

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.estimate)
        rates = (trees.value_at(rate, state.gradients) for rate in (learning_rate, beta))
        return _momentum_step(state, updates, params, *rates)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _momentum_step(
    state: NormalizedMomentumState, grads: Tree, params: Tree, rate: ArrayLike, beta: ArrayLike
) -> tuple[Tree, NormalizedMomentumState]:
    is_finite = norms.norm(grads).is_finite
    beta = jnp.where(state.gradients == state.dropped, 1, beta)
    estimate = InOrder().when(is_finite, lambda v: rules.momentum(v, grads, beta), state.estimate)
    steps = rules.normalized_step(estimate, jnp.where(is_finite, rate, 0), norms.norm(estimate))
    return trees.as_updates(steps, grads, params), NormalizedMomentumState(
        optax.safe_increment(state.gradients), trees.count_if(~is_finite, state.dropped), estimate
    )


class NormalizedStormState(NamedTuple):
    """State of `normalized_storm`."""

    samples: Samples
    estimator: Estimator

    def diagnostics(self) -> dict[str, jax.Array]:
        return self.samples.diagnostics()


def normalized_storm(
    learning_rate: optax.ScalarOrSchedule, beta: optax.ScalarOrSchedule, *, key: Key = 0
) -> optax.GradientTransformationExtraArgs:
    """Steps of length η along −v, where v = g(x_t) + (1 − β)·(v − g(x_{t−1})) on one sample.

    Round 0 is one update, which sets v = g. Every later round is two: a gradient at x_{t−1}, which
    is followed by the step, and one at x_t on the same sample. With a fresh sample the estimate
    would be ruined, so use `batch_step` or `minimize`, or follow `sample_index` in your own loop
    and promise so with `update(..., same_sample=True)`.

    Args:
        learning_rate: η; a number, or a schedule over rounds whose value at t leaves x_t.
        beta: β; a number, or a schedule over rounds.
        key: An int or a random key, for `sample_key`.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx = co.normalized_storm(0.25, beta=0.1)
        >>> print(co.minimize(lambda x, key: x - 9, jnp.zeros(1), tx, steps=9).params)
        [1.]
    """
    checks.rate("learning_rate", learning_rate)
    checks.rate("beta", beta, checks.fraction)
    check_key(key)

    def init(params: Tree) -> NormalizedStormState:
        checks.real_leaves("params", params)
        return NormalizedStormState(Samples.start(key), Estimator.start(params))

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        same_sample: ArrayLike | None = None,
        **_: Any,
    ) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.estimator.value)
        if same_sample is None:
            raise ValueError(
                "`normalized_storm` needs two gradients on the same sample. Use `batch_step` or "
                "`minimize`, or follow `sample_index` and call `update(..., same_sample=True)`."
            )
        t = state.samples.number
        rate = trees.value_at(learning_rate, jnp.maximum(t - 1, 0))
        return _storm_step(state, updates, params, rate, trees.value_at(beta, t), same_sample)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _storm_step(
    state: NormalizedStormState,
    grads: Tree,
    params: Tree,
    rate: ArrayLike,
    beta: ArrayLike,
    same_sample: ArrayLike,
) -> tuple[Tree, NormalizedStormState]:
    order, (samples, estimator) = InOrder(), state
    is_finite = norms.norm(grads).is_finite
    starts = samples.gradients == samples.dropped
    opens = ~starts & ~samples.is_repeat
    closes = samples.is_repeat & jnp.asarray(same_sample, bool)
    estimator = estimator.mix(order, starts & is_finite, grads, 1)
    estimator = estimator.close_pair(order, closes & is_finite, grads, beta)
    estimator = estimator.hold(order, opens & is_finite, grads)
    length = jnp.where(opens & order.finished, rate, 0)
    steps = estimator.step(length)()
    state = NormalizedStormState(samples.advance(is_finite, repeat=opens), estimator)
    return trees.as_updates(steps, grads, params), state


class AdaGradNormState(NamedTuple):
    """State of `adagrad_norm`."""

    gradients: jax.Array
    dropped: jax.Array
    scale: AdaGradScale

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.gradients, "dropped": self.dropped}


def adagrad_norm(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Steps of −η·g/b, where b² = 1 + Σ‖g‖² over the whole tree and all gradients so far.

    Args:
        learning_rate: η, a number or a schedule. No step is longer than this.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.adagrad_norm(1.0), jnp.zeros(3)
        >>> print(tx.update(jnp.ones(3), tx.init(params), params)[0].round(3))
        [-0.5 -0.5 -0.5]
    """
    checks.rate("learning_rate", learning_rate)

    def init(params: Tree) -> AdaGradNormState:
        checks.real_leaves("params", params)
        return AdaGradNormState(trees.new_count(), trees.new_count(), AdaGradScale.start(params))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, updates)
        return _adagrad_step(state, updates, params, trees.value_at(learning_rate, state.gradients))

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _adagrad_step(
    state: AdaGradNormState, grads: Tree, params: Tree, rate: ArrayLike
) -> tuple[Tree, AdaGradNormState]:
    grad_norm = norms.norm(grads)
    scale = state.scale.grow(grad_norm)
    return trees.as_updates(scale.step(grads, grad_norm, rate), grads, params), AdaGradNormState(
        optax.safe_increment(state.gradients),
        trees.count_if(~grad_norm.is_finite, state.dropped),
        scale,
    )
