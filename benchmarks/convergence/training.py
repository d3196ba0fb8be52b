"""One training run, in the Python loop over a jitted step that most users write."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

import ctagd_optax as co
from benchmarks.convergence.workloads import Workload
from benchmarks.data import Split

Curve = list[float | None]
Settings = dict[str, Any]  # The keywords of `optimizer`, all numbers.

CHECKS_PER_EPOCH = 4
STATISTICS_ROWS = 2048


class Trainer:
    """Compiles once for all settings and seeds."""

    def __init__(
        self, workload: Workload, optimizer: Callable[..., optax.GradientTransformation]
    ) -> None:
        self.workload = workload
        self.train = jax.device_put(workload.splits.train)

        @jax.jit
        def start(seed: int, settings: Settings) -> tuple[Any, Any]:
            params = workload.start(seed)
            return params, optimizer(**settings).init(params)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry: Any, settings: Settings, train: Split, rows: jax.Array) -> tuple[Any, Any]:
            params, state = carry
            grads = jax.grad(workload.loss)(params, Split(*(x[rows] for x in train)))
            updates, state = optimizer(**settings).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        @jax.jit
        def answer(carry: Any, train: Split) -> Any:
            weights = co.eval_params(carry[1], carry[0])
            return workload.variables(weights, train.inputs[:STATISTICS_ROWS])

        self.start, self.step, self.answer = start, step, answer
        self.held_out_loss = jax.jit(workload.held_out_loss)

    def batches(self, seed: int, steps: int) -> np.ndarray:
        """The rows of each step, shuffled anew for every pass over the data."""
        workload, rng = self.workload, np.random.default_rng(seed)
        size = len(self.train.labels)
        per_pass = size // workload.batch_size * workload.batch_size
        passes = math.ceil(steps * workload.batch_size / per_pass)
        rows = np.concatenate([rng.permutation(size)[:per_pass] for _ in range(passes)])
        return rows.astype(np.int32).reshape(-1, workload.batch_size)[:steps]

    def score(self, variables: Any, chunks: list[Split]) -> float:
        losses = [self.held_out_loss(variables, chunk) for chunk in chunks]
        return float(np.average(losses, weights=[len(chunk.labels) for chunk in chunks]))

    def losses(
        self, settings: Settings, seed: int, held_out: Split, checks: Sequence[int] = ()
    ) -> Curve:
        """The held-out loss after each count of steps in `checks`; None once the run diverged."""
        settings, checks = jax.device_put(settings), checks or epoch_checks(self.workload)
        carry, chunks = self.start(seed, settings), _chunks(held_out)
        curve: Curve = [None] * len(checks)
        for check, stretch in enumerate(np.split(self.batches(seed, checks[-1]), checks[:-1])):
            for rows in stretch:
                carry = self.step(carry, settings, self.train, rows)
            loss = self.score(self.answer(carry, self.train), chunks)
            if not math.isfinite(loss):
                break
            curve[check] = float(f"{loss:.5g}")
        return curve


def epoch_checks(workload: Workload) -> list[int]:
    epoch = [
        len(part) for part in np.array_split(range(workload.steps_per_epoch), CHECKS_PER_EPOCH)
    ]
    return np.cumsum(epoch * workload.epochs).tolist()


def _chunks(held_out: Split, size: int = 500) -> list[Split]:
    """Parts whose activations fit in the cache."""
    starts = range(0, len(held_out.labels), size)
    return [Split(*(jax.device_put(x[i : i + size]) for x in held_out)) for i in starts]
