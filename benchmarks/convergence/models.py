"""The networks. Muon leaves the layers named "embedding", "position" and "head" to AdamW."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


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


class ResNet(nn.Module):
    """A strided stem and two residual blocks, with BatchNorm."""

    width: int = 16

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        def layer(x: jax.Array, window: int = 3, stride: int = 1) -> jax.Array:
            x = nn.Conv(self.width, (window, window), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.0)(x)

        side = round(x.shape[-1] ** 0.5)
        x = nn.relu(layer(x.reshape(-1, side, side, 1), 4, 4))
        for _ in range(2):
            x = nn.relu(x + layer(nn.relu(layer(x))))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


class Autoencoder(nn.Module):
    """Gives a logit for each pixel."""

    widths: tuple[int, ...] = (128, 64, 32, 16, 32, 64, 128)

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = pixels
        for width in self.widths:
            x = nn.tanh(nn.Dense(width)(x))
        return nn.Dense(pixels.shape[-1], name="head")(x)


class Transformer(nn.Module):
    """A causal pre-norm transformer."""

    vocabulary: int
    layers: int = 2
    width: int = 48
    heads: int = 2
    expansion: int = 2
    dtype: Any = jnp.float32  # Of the products. The weights and the residual stream are float32.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length, dense = (
            tokens.shape[-1],
            functools.partial(nn.Dense, use_bias=False, dtype=self.dtype),
        )
        x = nn.Embed(self.vocabulary, self.width, name="embedding")(tokens)
        x += nn.Embed(length, self.width, name="position")(jnp.arange(length))
        for _ in range(self.layers):
            qkv = dense(3 * self.width)(nn.RMSNorm()(x))
            query, key, value = jnp.split(qkv.reshape(*tokens.shape, 3 * self.heads, -1), 3, -2)
            attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            x += dense(self.width)(attended.reshape(x.shape))
            hidden = dense(self.expansion * self.width)(nn.RMSNorm()(x))
            x += dense(self.width)(nn.relu(hidden))
        return nn.Dense(self.vocabulary, name="head")(nn.RMSNorm()(x))
