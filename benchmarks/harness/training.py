"""Training runs of one method on one workload, which share one compiled program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ctagd_optax as co
from benchmarks import reporting
from benchmarks.harness.store import stored
from benchmarks.harness.workload import Sample, Tree, Workload
from benchmarks.optimizers import METHODS, Settings
from benchmarks.workloads import WORKLOADS

SEEDS = (1, 2, 3)  # These are scored on the test split, and seed 0 on the validation split.
LANES = 9  # The runs that an accelerator makes at once.


def marks(horizon: int, checks: int) -> list[int]:
    return [horizon * (i + 1) // checks for i in range(checks)]


def for_json(scores: np.ndarray) -> list[Any]:
    return np.where(np.isfinite(scores), scores, np.array(None)).tolist()


class Trial(NamedTuple):
    settings: Settings
    seed: int = 0


class Carry(NamedTuple):
    params: Tree
    state: Any
    world: Tree


class Trainer:
    """A run is scored `checks` times. Its setting `horizon` may end it before `steps`."""

    def __init__(
        self, workload: str, method: str, steps: int = 0, checks: int = 1, lanes: int = LANES
    ) -> None:
        self.workload: Workload = WORKLOADS[workload]()
        self.method, self.steps, self.checks = METHODS[method], steps or self.workload.steps, checks
        self.lanes = 1 if jax.default_backend() == "cpu" else lanes
        self.path = reporting.runs() / workload / f"{method}, {self.steps} steps, {checks} checks"
        self.splits = jax.device_put(self.workload.splits)
        self.start = jax.jit(self._per_lane(self._start, 0))
        self.step = jax.jit(self._per_lane(self._step, 2), donate_argnums=0)
        self.score = jax.jit(self._per_lane(self._score, 2))

    def curves(self, trials: Sequence[Trial]) -> np.ndarray:
        """Per trial and check, the held-out loss; infinite once the run has diverged."""
        return self.scores(trials)[..., 0]

    def scores(self, trials: Sequence[Trial]) -> np.ndarray:
        """`curves`, with a last axis for the loss and for any error rate."""

        def make(missing: list[Trial]) -> list[Any]:
            starts = range(0, len(missing), self.lanes)
            return [curve for i in starts for curve in self._run(missing[i : i + self.lanes])]

        whole = [Trial({"horizon": self.steps} | settings, seed) for settings, seed in trials]
        return np.nan_to_num(np.array(stored(self.path, whole, make), float), nan=np.inf)

    def arguments(self, trials: Sequence[Trial]) -> tuple[Trial, jax.Array]:
        """The trials, one to a lane, and the rows of each one's batches."""
        padded = [*trials, *[trials[-1]] * (self.lanes - len(trials))]
        settings = {x: np.float32([t.settings[x] for t in padded]) for x in trials[0].settings}
        seeds: Any = np.int32([trial.seed for trial in padded])
        return jax.device_put((Trial(settings, seeds), np.stack([self._order(s) for s in seeds])))

    def _run(self, trials: Sequence[Trial]) -> list[Any]:
        lanes, order = self.arguments(trials)
        train, validation, test = self.splits
        longest = max(trial.settings["horizon"] for trial in trials)
        carry, scores = self.start(lanes), []
        # Not a compiled loop, in which XLA's convolutions are six times slower on a CPU.
        for stretch in np.split(
            np.arange(longest, dtype=np.int32), marks(longest, self.checks)[:-1]
        ):
            for t in stretch:
                carry = self.step(carry, lanes, order, train, t)
            scores.append(self.score(carry, test if trials[0].seed else validation, train))
        rounded = np.vectorize(lambda x: float(f"{x:.6g}"))(np.swapaxes(scores, 0, 1))
        return for_json(rounded[: len(trials)])

    def _order(self, seed: int) -> np.ndarray:
        """Shuffled anew for every pass over the data."""
        batch = self.workload.batch
        if not batch:
            return np.zeros((self.steps, 0), np.int32)
        size = len(jax.tree.leaves(self.splits.train)[0])
        passes = np.tile(np.arange(size, dtype=np.int32), (self.steps // (size // batch) + 1, 1))
        rows = np.random.default_rng(seed).permuted(passes, axis=1)[:, : size // batch * batch]
        return rows.reshape(-1, batch)[: self.steps]

    def _per_lane(self, function: Any, shared: int) -> Any:
        """`function` over lanes, which share its last arguments."""

        def mapped(*arguments: Any) -> Any:
            own, rest = arguments[: len(arguments) - shared], arguments[len(arguments) - shared :]
            if self.lanes > 1:
                return jax.vmap(lambda own: function(*own, *rest))(own)
            result = function(*jax.tree.map(lambda x: x[0], own), *rest)
            return jax.tree.map(lambda x: x[None], result)

        return mapped

    def _optimizer(self, trial: Trial) -> optax.GradientTransformation:
        return self.method.optimizer(self.steps, trial.seed, **trial.settings)

    def _start(self, trial: Trial) -> Carry:
        key, collect = jax.random.key(trial.seed), self.workload.collect
        params = self.workload.start(key)
        world = collect and collect(params, None, Sample(None, key, jnp.int32(0)))
        return Carry(params, self._optimizer(trial).init(params), world)

    def _step(self, carry: Carry, trial: Trial, order: jax.Array, train: Tree, t: Any) -> Carry:
        params, state, world = carry
        index = co.sample_index(state) if "stage" in co.diagnostics(state) else t
        key = jax.random.fold_in(jax.random.key(trial.seed + 1000), index)
        sample = Sample(jax.tree.map(lambda column: column[order[index]], train), key, t)
        if self.workload.collect:
            world = self.workload.collect(params, world, sample)
            sample = sample._replace(batch=world)
        grads = jax.grad(self.workload.loss)(params, sample)
        updates, state = self._optimizer(trial).update(grads, state, params)
        return Carry(optax.apply_updates(params, updates), state, world)

    def _score(self, carry: Carry, held_out: Tree, train: Tree) -> jax.Array:
        weights = co.eval_params(carry.state, carry.params)
        return self.workload.score(weights, carry.world or held_out, train).reshape(-1)
