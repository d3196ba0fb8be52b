"""The three paths of the variance-reduction methods, as optimizers of their own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, extra_arguments, norms, trees
from ctagd_optax.common.drops import Drops
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction import rules
from ctagd_optax.variance_reduction.estimator import Estimator
from ctagd_optax.variance_reduction.rules import AdaGradScale
from ctagd_optax.variance_reduction.samples import Key, SampleStream, check_key


class MomentumState(NamedTuple):
    """State of `normalized_momentum`."""

    gradients: jax.Array
    drops: Drops
    estimate: Tree

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.gradients, **self.drops.scalars()}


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

    def init(params: Tree) -> MomentumState:
        checks.real_leaves("params", params)
        return MomentumState(trees.new_count(), Drops.start(), trees.new_buffer(params))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.estimate)
        rates = (trees.value_at(rate, state.gradients) for rate in (learning_rate, beta))
        return _momentum_step(state, updates, params, *rates)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _momentum_step(
    state: MomentumState, grads: Tree, params: Tree, rate: ArrayLike, beta: ArrayLike
) -> tuple[Tree, MomentumState]:
    is_finite = norms.all_finite(grads)
    beta = jnp.where(is_finite, jnp.where(state.gradients == state.drops.total, 1, beta), 0)
    estimate = trees.blend(state.estimate, rules.usable(grads, is_finite), beta)
    steps = rules.normalized_step(estimate, jnp.where(is_finite, rate, 0))
    drops = state.drops.after(is_finite)
    state = MomentumState(optax.safe_increment(state.gradients), drops, estimate)
    return trees.as_updates(drops.or_nan(steps), grads, params), state


class StormState(NamedTuple):
    """State of `normalized_storm`."""

    samples: SampleStream
    drops: Drops
    estimator: Estimator
    same_sample: Any = None

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.samples.gradients, **self.drops.scalars()}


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

    def init(params: Tree) -> StormState:
        checks.real_leaves("params", params)
        return StormState(SampleStream.start(key), Drops.start(), Estimator.start(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.estimator.value)
        same_sample = extra_arguments.flag(state, "same_sample", extra, default=None)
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
    state: StormState,
    grads: Tree,
    params: Tree,
    rate: ArrayLike,
    beta: ArrayLike,
    same_sample: ArrayLike,
) -> tuple[Tree, StormState]:
    is_finite = norms.all_finite(grads)
    usable, is_repeat = rules.usable(grads, is_finite), state.samples.is_repeat
    starts = state.samples.gradients == state.drops.total
    opens = ~starts & ~is_repeat
    closes = is_repeat & state.estimator.can_close(is_finite, same_sample)
    beta = jnp.where(closes, beta, jnp.where(starts, 1, 0))
    estimator = state.estimator.observe(usable, beta, closes).hold(usable, opens & is_finite)
    steps = rules.normalized_step(estimator.value, jnp.where(opens, rate, 0))
    drops = state.drops.after(is_finite)
    state = state._replace(samples=state.samples.advance(opens), drops=drops, estimator=estimator)
    return trees.as_updates(drops.or_nan(steps), grads, params), state


class AdaGradState(NamedTuple):
    """State of `adagrad_norm`."""

    gradients: jax.Array
    drops: Drops
    scale: AdaGradScale

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.gradients, **self.drops.scalars()}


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

    def init(params: Tree) -> AdaGradState:
        checks.real_leaves("params", params)
        return AdaGradState(trees.new_count(), Drops.start(), AdaGradScale.start(params))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, updates)
        return _adagrad_step(state, updates, params, trees.value_at(learning_rate, state.gradients))

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _adagrad_step(
    state: AdaGradState, grads: Tree, params: Tree, rate: ArrayLike
) -> tuple[Tree, AdaGradState]:
    grad_norm = norms.norm(grads)
    scale = state.scale.grow(grad_norm)
    usable = rules.usable(grads, grad_norm.is_finite)
    steps = rules.normalized_step(usable, scale.length(grad_norm, rate), grad_norm)
    drops = state.drops.after(grad_norm.is_finite)
    state = AdaGradState(optax.safe_increment(state.gradients), drops, scale)
    return trees.as_updates(drops.or_nan(steps), grads, params), state
