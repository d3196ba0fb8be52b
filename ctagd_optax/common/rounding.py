"""Telling what rounding did to `params` from what a projection or the user did."""

import jax
import jax.numpy as jnp

from ctagd_optax.common.trees import like


def is_rounding(param: jax.Array, asked: jax.Array, step: jax.Array) -> jax.Array:
    """Whether `param` is the point asked for, as nearly as an update of size `step` can be."""
    allowed = float(jnp.finfo(jnp.result_type(param)).eps) * (abs(asked) + abs(like(step, asked)))
    return abs(like(param, asked) - asked) <= allowed


def is_edited(param: jax.Array, asked: jax.Array, scale: jax.Array) -> jax.Array:
    """Whether `param` is clearly not the point asked for, coming from one of the size `scale`."""
    return ~is_rounding(param, asked, 4 * (abs(asked) + abs(scale))) & jnp.isfinite(param)


def reached(param: jax.Array, asked: jax.Array, step: jax.Array) -> jax.Array:
    """The current point. It is `param`, so that projections and edits count.

    But a 16-bit entry within rounding of the point asked for stands for that point: otherwise
    small steps would never add up.
    """
    # `asked` is named even where XLA will drop it: `jit` prunes an unused argument, and then pairs
    # each later donated buffer with the wrong result, which costs a copy of each.
    is_asked = is_narrow(param) and is_rounding(param, asked, step)
    return jnp.where(is_asked, asked, like(param, asked))


def is_narrow(param: jax.Array) -> bool:
    return jnp.result_type(param).itemsize < 4
