"""SOAP, after Vyas et al., https://arxiv.org/abs/2409.11321.

It is Adam in the eigenbases of each matrix's two Gram matrices. A kernel is one matrix, whose
columns are its last axis. A vector, or a side over `MAX_SIDE`, is left in its coordinates.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ctagd_optax.common.branching import branch

MAX_SIDE = 10_000


class Side(NamedTuple):
    gram: jax.Array
    basis: jax.Array


class Leaf(NamedTuple):
    momentum: jax.Array
    squares: jax.Array  # In the bases.
    sides: dict[int, Side]  # By axis.


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    weight_decay: Any = 0.01,
    frequency: ArrayLike = 10,
) -> optax.GradientTransformation:
    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), [_start(leaf) for leaf in jax.tree.leaves(params)]

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (count, leaves), (grads, structure) = state, jax.tree.flatten(updates)
        # The first gradient only finds the bases.
        t = jnp.maximum(count, 1)
        is_running = count > 0
        steps, new = [], []
        for grad, leaf in zip(grads, leaves, strict=True):
            g = grad.reshape(leaf.momentum.shape)
            momentum = is_running * (b1 * leaf.momentum + (1 - b1) * g)
            squares = is_running * (b2 * leaf.squares + (1 - b2) * _into(leaf, g) ** 2)
            adam = _into(leaf, momentum) / (1 - b1**t) / (jnp.sqrt(squares / (1 - b2**t)) + 1e-8)
            steps.append(_out_of(leaf, adam).reshape(grad.shape))
            sides = {
                axis: Side(b2 * gram + (1 - b2) * (g.T @ g if axis else g @ g.T), basis)
                for axis, (gram, basis) in leaf.sides.items()
            }
            new.append(Leaf(momentum, squares, sides))
        new = branch(~is_running, lambda new: [_decompose(leaf) for leaf in new], new)
        is_due = is_running & (count % frequency == 0)
        new = branch(is_due, lambda new: [_refresh(leaf) for leaf in new], new)
        return jax.tree.unflatten(structure, steps), (count + 1, new)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _start(param: jax.Array) -> Leaf:
    shape = param.reshape(-1, param.shape[-1]).shape if param.ndim > 1 else param.shape
    sides = {
        axis: Side(jnp.zeros((n, n)), jnp.eye(n))
        for axis, n in enumerate(shape)
        if param.ndim > 1 and n <= MAX_SIDE
    }
    return Leaf(jnp.zeros(shape), jnp.zeros(shape), sides)


def _into(leaf: Leaf, x: jax.Array) -> jax.Array:
    for axis, side in leaf.sides.items():
        x = x @ side.basis if axis else side.basis.T @ x
    return x


def _out_of(leaf: Leaf, x: jax.Array) -> jax.Array:
    for axis, side in leaf.sides.items():
        x = x @ side.basis.T if axis else side.basis @ x
    return x


def _decompose(leaf: Leaf) -> Leaf:
    sides = {a: Side(s.gram, jnp.linalg.eigh(s.gram)[1][:, ::-1]) for a, s in leaf.sides.items()}
    return leaf._replace(sides=sides)


def _refresh(leaf: Leaf) -> Leaf:
    """One power iteration and a QR, with the directions in order of their eigenvalues."""
    squares, sides = leaf.squares, {}
    for axis, (gram, basis) in leaf.sides.items():
        power = gram @ basis
        order = jnp.argsort(-jnp.sum(basis * power, 0))
        squares = jnp.take(squares, order, axis)
        sides[axis] = Side(gram, jnp.linalg.qr(power[:, order])[0])
    return Leaf(leaf.momentum, squares, sides)
