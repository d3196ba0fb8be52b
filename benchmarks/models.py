"""The networks. Muon leaves the layers named "embedding", "position" and "head" to AdamW."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """With no hidden layer, a linear model."""

    hidden: tuple[int, ...]
    outputs: int = 10
    activation: Any = nn.relu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.outputs, name="head")(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        side = round(x.shape[-1] ** 0.5)
        x = x.reshape(-1, side, side, 1)
        for width, window, stride in ((16, 4, 4), (32, 3, 2)):
            x = nn.Conv(width, (window, window), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.0)(x))
        x = nn.relu(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dense(10, name="head")(x)


class Transformer(nn.Module):
    """A causal pre-norm transformer, with QK-norm and outputs that start at zero."""

    vocabulary: int
    layers: int = 2
    width: int = 48
    heads: int = 2
    expansion: int = 2
    dtype: Any = jnp.float32  # Of the products. The weights and the residual stream are float32.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        output, length = functools.partial(dense, kernel_init=nn.zeros), tokens.shape[-1]
        x = nn.Embed(self.vocabulary, self.width, name="embedding")(tokens)
        x += nn.Embed(length, self.width, name="position")(jnp.arange(length))
        for _ in range(self.layers):
            qkv = dense(3 * self.width)(nn.RMSNorm()(x))
            query, key, value = jnp.split(qkv.reshape(*tokens.shape, 3 * self.heads, -1), 3, -2)
            query, key = (nn.RMSNorm(dtype=self.dtype)(each) for each in (query, key))
            attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            x += output(self.width)(attended.reshape(x.shape))
            hidden = dense(self.expansion * self.width)(nn.RMSNorm()(x))
            x += output(self.width)(nn.relu(hidden))
        return nn.Dense(self.vocabulary, kernel_init=nn.zeros, name="head")(nn.RMSNorm()(x))
