"""Classification problems, as a Flax model with its data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.data import Split
from benchmarks.models import MLP


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
    """A pytree, so that `jit` can take the data as an argument instead of baking it in."""

    train: Split
    test: Split
    model: MLP = dataclasses.field(metadata={"static": True})
    batch: int = dataclasses.field(metadata={"static": True})

    def start(self) -> Any:
        return self.model.init(jax.random.key(0), self.train.inputs[:1])

    def loss(self, params: Any, rows: Any = ...) -> jax.Array:
        """On the whole training set by default."""
        logits = self.model.apply(params, self.train.inputs[rows])
        labels = self.train.labels[rows]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def gradient(self, params: Any, key: jax.Array) -> Any:
        """On a minibatch drawn with replacement, which makes the samples independent."""
        rows = jax.random.randint(key, (self.batch,), 0, len(self.train.labels))
        return jax.grad(self.loss)(params, rows)

    def accuracy(self, params: Any) -> jax.Array:
        """On the test set, in percent."""
        logits: Any = self.model.apply(params, self.test.inputs)
        return 100 * jnp.mean(logits.argmax(-1) == self.test.labels)


def classifier(splits: tuple[Split, Split], hidden: tuple[int, ...], batch: int) -> Classifier:
    train, test = jax.tree.map(jnp.asarray, splits)
    return Classifier(train, test, MLP(hidden), batch)
