"""BatchNorm statistics for weights that the training loop never ran."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.common import trees
from ctagd_optax.common.trees import Tree


def refit_statistics(
    forward: Callable[[Tree, Any], Tree], statistics: Tree, batches: Iterable[Any]
) -> Tree:
    """The running statistics on which `forward` would settle, from one pass over `batches`.

    The statistics kept during training describe `params`. Use this to get those of `eval_params`.

    Args:
        forward: From running statistics and a batch to the updated statistics: the model in
            training mode, with the weights to evaluate.
        statistics: The current ones. Any that `forward` leaves alone are returned unchanged.
        batches: Training batches of one size; a few are enough.

    Examples:
        >>> import jax.numpy as jnp, ctagd_optax as co
        >>> def forward(mean, batch):
        ...     return 0.99 * mean + 0.01 * batch.mean()
        >>> batches = jnp.array([[1.0, 2.0], [4.0, 5.0]])
        >>> print(f"{co.refit_statistics(forward, jnp.zeros(()), batches):.3f}")
        3.000
    """
    # An update is m·old + (1 − m)·new. From zeros it gives (1 − m)·new, and a probe reveals m.
    # In 16 bits, m·old would round 1 − m away.
    zeros = mean = trees.new_buffer(statistics)
    shares = None
    for seen, batch in enumerate(batches, start=1):
        from_zeros = trees.widen(forward(zeros, batch))
        mean = trees.blend(mean, from_zeros, 1 / seen)
        if shares is None:
            probe = jax.tree.map(lambda leaf: 1 + abs(leaf), from_zeros)
            shares = jax.tree.map(
                lambda p, moved, still: (p - moved + still) / p,
                probe,
                trees.widen(forward(probe, batch)),
                from_zeros,
            )
    if shares is None:
        raise ValueError("`batches` must hold at least one batch, got none.")
    return jax.tree.map(
        lambda old, new, share: jnp.where(share > 0, trees.like(new / share, old), old),
        statistics,
        mean,
        shares,
    )
