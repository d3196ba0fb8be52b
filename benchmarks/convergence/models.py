"""The networks. Muon leaves the layers named "embedding", "position" and "head" to AdamW."""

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


class Transformer(nn.Module):
    """A causal pre-norm transformer."""

    vocabulary: int
    layers: int = 2
    width: int = 48
    heads: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[-1]
        x = nn.Embed(self.vocabulary, self.width, name="embedding")(tokens)
        x += nn.Embed(length, self.width, name="position")(jnp.arange(length))
        for _ in range(self.layers):
            qkv = nn.Dense(3 * self.width, use_bias=False)(nn.RMSNorm()(x))
            query, key, value = jnp.split(qkv.reshape(*tokens.shape, 3 * self.heads, -1), 3, -2)
            attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            x += nn.Dense(self.width, use_bias=False)(attended.reshape(x.shape))
            hidden = nn.relu(nn.Dense(2 * self.width, use_bias=False)(nn.RMSNorm()(x)))
            x += nn.Dense(self.width, use_bias=False)(hidden)
        return nn.Dense(self.vocabulary, name="head")(nn.RMSNorm()(x))
