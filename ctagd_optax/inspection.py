"""Reading an optimizer state, wherever ours sits inside it."""

import collections
import functools

import jax
import jax.numpy as jnp
import optax

from ctagd_optax import state_search
from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.state_search import fill, find
from ctagd_optax.variance_reduction.samples import Samples, key_at


def eval_params(opt_state: optax.OptState, params: Tree) -> Tree:
    """The weights to evaluate or save: the answer so far, with the tree and dtypes of `params`.

    It is `params` for CT-AGD and wherever a leaf or the whole state is not ours, so one
    evaluation loop serves every optimizer.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> params = jnp.ones(2)
        >>> print(co.eval_params(optax.adam(0.1).init(params), params))
        [1. 1.]
    """

    def prefer(has_answer: jax.Array, param: jax.Array, answer: jax.Array) -> jax.Array:
        answer = answer.astype(jnp.result_type(param))
        return jnp.where(trees.leading(has_answer, answer), answer, param)

    if params is None:
        raise ValueError("`eval_params` needs the current `params`, got None.")
    for found in find(opt_state, state_search.WITH_ANSWER):
        has_answer, answer = found.state.answer()
        params = fill(params, answer, functools.partial(prefer, has_answer))
    return params


def curvature(opt_state: optax.OptState, params: Tree) -> Tree:
    """Ĥ, the estimate of the Hessian's diagonal, as a tree like `params`.

    Right after an epoch's last update it is that epoch's; in mid-epoch, the estimate so far.
    Leaves that another optimizer handles are 0.
    """
    states = find(opt_state, state_search.WITH_CURVATURE)
    if not states:
        raise ValueError(
            "This optimizer state holds no curvature: use `ctagd`, `curvature_tuned` or "
            "`centroid_newton`."
        )
    estimate = trees.new_buffer(params)
    for found in states:
        estimate = fill(estimate, found.state.curvature(), lambda _, leaf: leaf)
    return estimate


def diagnostics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """A flat dict of scalars for a logger; empty if no part of the state is ours.

    With several of our methods, each name is prefixed by its group's label, or else by its place
    in the chain, as in `"head/gamma"` and `"0/gradients"`.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> print(co.diagnostics(co.ctagd(0.1, 100).init(jnp.ones(2)))["gamma"])
        1.0
    """
    states = find(opt_state, state_search.OURS)
    if len(states) == 1:
        return states[0].state.diagnostics()
    sizes = collections.Counter(found.group for found in states)
    scalars: dict[str, jax.Array] = {}
    for place, (group, state) in enumerate(states):
        prefix = group if group and sizes[group] == 1 else f"{group}/{place}".lstrip("/")
        scalars |= {f"{prefix}/{name}": value for name, value in state.diagnostics().items()}
    return scalars


def sample_index(opt_state: optax.OptState) -> jax.Array:
    """The sample for the next gradient, counted from 0. It stands still when STORM wants it again.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> tx, params = co.anytime_vr(0, variant="paper"), jnp.ones(2)
        >>> state = tx.init(params)
        >>> for _ in range(5):
        ...     print(co.sample_index(state), end=",")
        ...     _, state = tx.update(params, state, params)
        0,1,2,2,3,
    """
    return _samples(opt_state).number


def sample_key(opt_state: optax.OptState) -> jax.Array:
    """A random key for the next gradient's batch and dropout, which follows `sample_index`."""
    samples = _samples(opt_state)
    return key_at(samples.key, samples.number)


def _samples(opt_state: optax.OptState) -> Samples:
    states = find(opt_state, state_search.WITH_SAMPLES)
    if not states:
        raise ValueError(
            "This optimizer state asks for no particular sample: only `adaptive_vr`, "
            "`anytime_vr` and `normalized_storm` do. Draw a fresh one for every update."
        )
    if len(states) > 1:
        raise ValueError(
            f"This optimizer state holds {len(states)} methods that each ask for their own sample: "
            "pass one group's state, or use `batch_step`, which serves them all."
        )
    return states[0].state.samples
