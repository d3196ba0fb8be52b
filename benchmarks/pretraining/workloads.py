"""The GPT, on bytes of text that it never sees twice, and the ResNet."""

import sysconfig
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.convergence import models
from benchmarks.convergence.workloads import Splits, Workload, on_images
from benchmarks.data import Split

HELD_OUT_TOKENS = 2**15


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int  # In sequences.
    horizon: int  # In steps.
    rate: float  # The middle one of those tried.


SIZES = {
    "tiny": Size(2, 64, 64, 16, 200, 1e-2),
    "mini": Size(4, 128, 64, 64, 400, 5e-3),
    "small": Size(6, 384, 256, 32, 800, 2e-3),
    "gpt2-small": Size(12, 768, 1024, 32, 2000, 1e-3),
}


def gpt(size: Size, text: Path | None = None) -> Workload:
    """By default the text is the source of Python's own library, some 30 MB."""
    files = [text] if text else sorted(Path(sysconfig.get_paths()["stdlib"]).glob("**/*.py"))
    content = b"".join(path.read_bytes() for path in files if "site-packages" not in path.parts)
    length, held_out = size.context + 1, HELD_OUT_TOKENS // size.context
    rows = np.frombuffer(content, np.uint8, len(content) // length * length).reshape(-1, length)
    needed = size.horizon * size.batch + 2 * held_out
    if len(rows) < needed:
        raise ValueError(
            f"This size reads {needed * length:,} bytes, and the text has {len(content):,}: "
            "pass a longer one with `--text`."
        )
    rows = np.random.default_rng(0).permutation(rows)[:needed].astype(np.int32)
    test, validation, train = np.split(rows, [held_out, 2 * held_out])
    splits = Splits(*(Split(part[:, :-1], part[:, 1:]) for part in (train, validation, test)))
    heads = max(size.width // 64, 2)
    model = models.Transformer(256, size.layers, size.width, heads, 4, jnp.bfloat16)
    return Workload(model, splits, size.batch, size.horizon, {})


def resnet() -> Workload:
    return on_images(models.ResNet(32), data.fashion_mnist())
