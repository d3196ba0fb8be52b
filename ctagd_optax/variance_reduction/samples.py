"""Random keys, and the stream of samples that a method asks for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ctagd_optax.common import trees

Key = int | jax.Array


def check_key(key: Any) -> None:
    array = key if isinstance(key, jax.Array) else np.asarray(key)
    is_typed = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    is_single = array.ndim == 0 and (is_typed or jnp.issubdtype(array.dtype, jnp.integer))
    is_legacy = array.shape in [(2,), (4,)] and not is_typed and array.dtype == jnp.uint32
    if not (is_single or is_legacy):
        raise ValueError(f"`key` must be an int or one JAX random key, got {key!r}.")


def key_data(key: Key, stream: int) -> jax.Array:
    """An independent key in raw form, since typed keys break `flax.serialization`."""
    if jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer):
        key = jax.random.key(key)
    return jax.random.bits(jax.random.fold_in(key, stream), (2,), jnp.uint32)


def key_at(data: jax.Array, index: ArrayLike) -> jax.Array:
    """The typed key at `index` in the stream that `data` starts."""
    if data.ndim > 1:  # A state stacked by `pmap` or `vmap`.
        return jax.vmap(key_at)(data, index)
    return jax.random.fold_in(jax.random.wrap_key_data(data, impl="threefry2x32"), index)


class SampleStream(NamedTuple):
    """Which sample the next gradient should use, and how many gradients came before."""

    key: jax.Array
    number: jax.Array
    is_repeat: jax.Array
    gradients: jax.Array

    @classmethod
    def start(cls, key: Key) -> "SampleStream":
        return cls(key_data(key, stream=0), trees.new_count(), jnp.array(False), trees.new_count())

    def advance(self, repeat: jax.Array) -> "SampleStream":
        number = trees.count_if(~repeat, self.number)
        return SampleStream(self.key, number, repeat, optax.safe_increment(self.gradients))
