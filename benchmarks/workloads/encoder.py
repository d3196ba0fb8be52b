"""all-MiniLM-L6-v2 (Sentence Transformers, Apache 2.0), to tell Shakespeare's speakers apart."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.data import Split
from benchmarks.harness.workload import Splits, Workload
from benchmarks.workloads.networks import network

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, TOKENS, SPEAKERS, BATCH = 6, 12, 16, 8, 16
RANK = 8
RATES = {"full": 2e-4, "LoRA": 4e-3}

type Weights = Callable[[str], Any]  # By name.


@functools.cache
def pretrained() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download  # Of the extra `fine-tuning`.
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def _normalized(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = jax.nn.standardize(x, epsilon=1e-12)
    return x * weights(f"{name}.LayerNorm.weight") + weights(f"{name}.LayerNorm.bias")


def _layer(weights: Weights, depth: int, x: jax.Array, mask: jax.Array) -> jax.Array:
    layer = f"encoder.layer.{depth}"

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights(f"{layer}.{name}.weight").T + weights(f"{layer}.{name}.bias")

    query, key, value = (
        dense(f"attention.self.{name}", x).reshape(*mask.shape, HEADS, -1)
        for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None])
    x = x + dense("attention.output.dense", attended.reshape(x.shape))
    x = _normalized(weights, f"{layer}.attention.output", x)
    x = x + dense("output.dense", jax.nn.gelu(dense("intermediate.dense", x), approximate=False))
    return _normalized(weights, f"{layer}.output", x)


class Classifier(nn.Module):
    """The encoder and a new head, on rows of tokens."""

    mode: str  # "full" or "LoRA".

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        def weights(name: str) -> Any:
            given = jnp.asarray(pretrained()[name])
            if self.mode == "full":
                return self.param(name, lambda _: given)
            if not name.endswith(("query.weight", "value.weight")):
                return given
            down = self.param(f"{name}.down", nn.initializers.lecun_normal(), (len(given), RANK))
            return given + (down @ self.param(f"{name}.up", nn.zeros, (RANK, len(given)))).T

        x = weights("embeddings.word_embeddings.weight")[ids]
        x += weights("embeddings.position_embeddings.weight")[:TOKENS]
        x += weights("embeddings.token_type_embeddings.weight")[0]
        x, mask = _normalized(weights, "embeddings", x), ids > 0
        for depth in range(LAYERS):
            x = _layer(weights, depth, x, mask)
        pooled = jax.nn.standardize(x.mean(1, where=mask[..., None]))
        return nn.Dense(SPEAKERS, kernel_init=nn.zeros, name="head")(pooled)


def _lines() -> tuple[list[str], np.ndarray]:
    """The longer lines of those who have most."""
    lines: dict[str, list[str]] = collections.defaultdict(list)
    for speech in data.tiny_shakespeare().split("\n\n"):
        speaker, *spoken = speech.strip().split("\n")
        lines[speaker] += [line for line in spoken if len(line) > 30]
    most = sorted(lines.values(), key=len, reverse=True)[:SPEAKERS]
    labels = np.repeat(np.arange(SPEAKERS, dtype=np.int32), [len(each) for each in most])
    return [line for each in most for line in each], labels


@functools.cache
def _splits() -> Splits:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    lines, labels = _lines()
    order = np.random.default_rng(0).permutation(len(labels))[:3500]
    ids = np.zeros((len(order), TOKENS), np.int32)  # 0 pads.
    for row, place in zip(ids, order, strict=True):
        tokens = tokenizer.encode(lines[place]).ids[:TOKENS]
        row[: len(tokens)] = tokens

    parts = (np.split(x, [2000, 2500]) for x in (ids, labels[order]))
    return Splits(*map(Split, *parts))


def workload(mode: str) -> Workload:
    return network(Classifier(mode), _splits(), steps=120, rate=RATES[mode], batch=BATCH)
