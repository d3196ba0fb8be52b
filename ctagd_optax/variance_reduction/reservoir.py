"""Keeping one random iterate of any optimizer."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.candidates import Reservoir
from ctagd_optax.variance_reduction.samples import Key, check_key


class ReservoirState(NamedTuple):
    """State of `reservoir`."""

    gradients: jax.Array
    kept: Reservoir

    @property
    def buffer(self) -> Tree:
        return self.kept.point

    def answer(self, params: Tree) -> Tree:
        return trees.where(self.gradients > 0, self.kept.point, params)

    def diagnostics(self) -> dict[str, jax.Array]:
        return {"gradients": self.gradients, "winner_age": self.gradients - self.kept.kept_at}


def reservoir(
    key: Key, *, weight: optax.ScalarOrSchedule | None = None
) -> optax.GradientTransformationExtraArgs:
    """Passes updates through, and keeps the `params` of update t with probability w_t / Σ w.

    `eval_params` returns the iterate kept. One that is not finite is passed over.

    Args:
        key: An int or a random key.
        weight: w, a schedule over updates such as the learning rate. Uniform by default.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> tx = optax.chain(optax.sgd(1.0), co.reservoir(0, weight=lambda t: 1.0 * (t == 3)))
        >>> print(co.minimize(lambda x, key: jnp.ones(1), jnp.zeros(1), tx, steps=9).params)
        [-3.]
    """
    check_key(key)
    weight = 1.0 if weight is None else weight
    checks.rate("weight", weight, checks.positive)

    def init(params: Tree) -> ReservoirState:
        checks.real_leaves("params", params)
        return ReservoirState(trees.new_count(), Reservoir.start(params, key, stream=1))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.update_arguments(updates, params, state.kept.point)
        return _step(state, updates, params, trees.value_at(weight, state.gradients))

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _step(
    state: ReservoirState, updates: Tree, params: Tree, weight: ArrayLike
) -> tuple[Tree, ReservoirState]:
    count = state.gradients
    kept = state.kept.draw(norms.all_finite(params), weight, count)
    kept = in_place(kept.wants(count), lambda old: old.take(params, count), kept)
    # Always true, but waiting for the copy lets XLA overwrite `params` in place.
    updates = trees.zero_unless(kept.kept_at <= count, updates)
    return updates, ReservoirState(optax.safe_increment(count), kept)
