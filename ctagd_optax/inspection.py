"""Reading an optimizer state, wherever ours sits inside it."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ctagd_optax import answers
from ctagd_optax.common import states, trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.samples import SampleStream, key_at

# A state with an answer of its own has a field of one of these names.
_TELLING_FIELDS = {"drops", "dropped", "kept", "weight_sum", "steps_since_sync"}


def eval_params(opt_state: optax.OptState, params: Tree) -> Tree:
    """The weights to evaluate or save: the answer so far, with the tree and dtypes of `params`.

    It knows Optax's `schedule_free`, `lookahead` and `sam` too, and is `params` for any optimizer
    whose `params` is its answer. So one evaluation loop serves them all.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> params = jnp.ones(2)
        >>> print(co.eval_params(optax.adam(0.1).init(params), params))
        [1. 1.]
    """
    _check_params(params)
    _check_state(opt_state)
    return answers.answer(opt_state, params)


def curvature(opt_state: optax.OptState, params: Tree) -> Tree:
    """Ĥ, how fast each weight's gradient changed as the weights moved, as a tree like `params`.

    It is the Hessian's diagonal only where the method's model holds: a diagonal Hessian for the
    epoch methods, and one that is diagonal in the layer's eigenbasis for eigentune. Right after an
    epoch's last update it is that epoch's; otherwise, the estimate so far. Leaves that another
    optimizer handles are 0.
    """
    _check_params(params)
    found = _find(opt_state, "curvature")
    if not found:
        raise ValueError(
            "This optimizer state holds no curvature: use `eigentune`, `ctagd`, `curvature_tuned` "
            "or `centroid_newton`."
        )
    estimate = jax.tree.map(_wide_zeros, params)
    for _, state in found:
        own = states.per_lane(state, type(state).curvature)
        estimate = answers.changed(estimate, state.buffer, own, state)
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
    _check_state(opt_state)
    # A direction is a part of its method, whose names should not change with it.
    found = _find(states.with_field(states.unwrapped(opt_state), "direction", None), "diagnostics")
    sizes = collections.Counter(group for group, _ in found)
    scalars: dict[str, jax.Array] = {}
    for place, (group, state) in enumerate(found):
        label = group if group and sizes[group] == 1 else f"{group}/{place}".lstrip("/")
        prefix = f"{label}/" if len(found) > 1 else ""
        # Copies, which outlive a donated state.
        scalars |= {prefix + name: jnp.copy(x) for name, x in state.diagnostics().items()}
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
    return jnp.copy(_samples(opt_state).number)


def sample_key(opt_state: optax.OptState) -> jax.Array:
    """A random key for the next gradient's batch and dropout, which follows `sample_index`."""
    samples = _samples(opt_state)
    return key_at(samples.key, samples.number)


def _samples(opt_state: optax.OptState) -> SampleStream:
    found = _find(opt_state, "samples")
    if not found:
        raise ValueError(
            "This optimizer state asks for no particular sample: only `adaptive_vr`, "
            "`anytime_vr` and `normalized_storm` do. Draw a fresh one for every update."
        )
    if len(found) > 1:
        raise ValueError(
            f"This optimizer state holds {len(found)} methods that each ask for their own sample: "
            "pass one group's state, or use `batch_step`, which serves them all."
        )
    return found[0].state.samples


def _find(opt_state: optax.OptState, attribute: str) -> list[states.Found]:
    _check_state(opt_state)
    return states.find(opt_state, states.has(attribute))


def _wide_zeros(leaf: jax.Array) -> jax.Array:
    return jnp.zeros_like(leaf) if jnp.iscomplexobj(leaf) else trees.new_buffer(leaf)


def _check_params(params: Tree) -> None:
    def is_state(node: Any) -> bool:
        is_optaxs = type(node).__module__.startswith("optax") and "State" in type(node).__name__
        return is_optaxs or states.has("diagnostics")(node)

    if params is None:
        raise ValueError("The current `params` are needed, got None.")
    if any(map(is_state, jax.tree.leaves(params, is_leaf=is_state))):
        raise ValueError("`params` holds an optimizer state: the order is `(opt_state, params)`.")


def _check_state(opt_state: Any) -> None:
    if opt_state is None or (hasattr(opt_state, "init") and hasattr(opt_state, "update")):
        raise ValueError(
            f"`opt_state` must be what `tx.init` or `tx.update` returned, got {opt_state!r:.60}."
        )
    for path, node in jax.tree.leaves_with_path(opt_state, is_leaf=states.is_record):
        if not states.is_record(node) and any(
            getattr(k, "key", 0) in _TELLING_FIELDS for k in path
        ):
            raise ValueError(
                "`opt_state` is made of plain dicts, as a checkpoint restored without a target is. "
                "Restore it into `tx.init(params)`, or pass an `nnx.Optimizer`'s `opt_state`."
            )
