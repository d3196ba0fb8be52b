"""A non-convex function whose constants are known, and the paper's three kinds of oracle for it."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp

Kind = Literal["noiseless", "average-smooth", "standard-smooth"]
KINDS: tuple[Kind, ...] = ("noiseless", "average-smooth", "standard-smooth")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Oracle:
    """f(x) = Σ w_i·x_i² / (1 + x_i²), with weights from `flattest` to 1.

    The noise is Gaussian. The average-smooth oracle's depends on the sample alone. The
    standard-smooth oracle's depends on the bits of x too, so one sample gives unrelated noise at
    two points, however close.
    """

    kind: Kind
    noise: float = 1.0
    size: int = 20
    flattest: float = 0.1
    offset: float = 1.0

    smoothness = 2.0  # L, and L̄ where it exists.

    @property
    def sigma(self) -> float:
        return 0.0 if self.kind == "noiseless" else self.noise

    def start(self) -> jax.Array:
        return self.offset * jnp.cos(jnp.arange(self.size))

    def loss(self, x: jax.Array) -> jax.Array:
        return jnp.sum(jnp.geomspace(self.flattest, 1, self.size) * x**2 / (1 + x**2))

    def gradient(self, x: jax.Array, key: jax.Array) -> jax.Array:
        if self.kind == "standard-smooth":
            key = jax.random.fold_in(key, jnp.sum(x.astype(jnp.float32).view(jnp.uint32)))
        noise = self.sigma / math.sqrt(self.size) * jax.random.normal(key, x.shape)
        return jax.grad(self.loss)(x) + noise
