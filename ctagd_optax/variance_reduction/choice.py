"""The default variants' choice, after each phase, between the average and a random iterate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctagd_optax.common import norms, rounding, trees
from ctagd_optax.common.trees import Tree
from ctagd_optax.variance_reduction.candidates import Reservoir, Validation
from ctagd_optax.variance_reduction.phases import Phase

HANDICAP = 4.0  # A random iterate must have this many times less gradient than the average.
RADIUS = 1e18  # A phase starts this near the first point, which bounds its loss.


class Turn(NamedTuple):
    """What this update does about a validation."""

    leaves: jax.Array  # It leaves the path, for the average.
    has_arrived: jax.Array  # Its gradient is the first at the average.
    between: jax.Array  # It goes on to the random iterate.
    returns: jax.Array  # It goes back to the path.
    is_last: jax.Array  # It goes to the answer, for good.
    is_first: jax.Array  # It is the first of a path.
    path_end: jax.Array

    @classmethod
    def of(
        cls,
        phase: Phase,
        count: jax.Array,
        budget: int | None,
        is_done: jax.Array,
        is_first: jax.Array,
    ) -> "Turn":
        leaves, between, returns = phase.visits(count + 1)
        is_last = budget is not None and count + 1 >= budget
        flags = leaves, phase.visits(count)[0], between, returns, is_last, is_first
        return cls._make([*(flag & ~is_done for flag in flags), phase.path_end])

    @property
    def is_due(self) -> jax.Array:
        return jnp.stack(self[:-1]).any()


class Choice(NamedTuple):
    origin: Tree  # The first point.
    parked: Tree  # Where the path goes on after a validation.
    norms: jax.Array  # Of the mean gradients at the average and at the random iterate.
    bar: jax.Array  # What the random iterate must get under.
    winner: jax.Array  # −1 until the first validation.
    winner_at: jax.Array
    is_feasible: jax.Array  # Whether the user's chain let the average be, when it was asked for.

    @classmethod
    def start(cls, params: Tree) -> "Choice":
        dtype = trees.wide_dtype(params)
        return cls(
            origin=trees.new_buffer(params),
            parked=trees.new_buffer(params),
            norms=jnp.zeros(2, dtype),
            bar=jnp.zeros((), dtype),
            winner=trees.new_count(-1),
            winner_at=trees.new_count(),
            is_feasible=jnp.array(False),
        )

    def note(self, turn: Turn, here: Tree, onward: Tree, params: Tree, average: Tree) -> "Choice":
        """A mean need not meet a constraint that is not convex. The answer is then `params`."""
        edited = jax.tree.map(rounding.is_edited, params, average, self.parked)
        is_feasible = norms.largest(lambda flags: flags, edited) == 0
        return self._replace(
            origin=trees.where(turn.is_first, here, self.origin),
            parked=trees.where(turn.leaves, onward, self.parked),
            is_feasible=jnp.where(turn.has_arrived, is_feasible, self.is_feasible),
        )

    def judge(
        self, turn: Turn, validation: Validation, mean: Tree, reservoir: Reservoir
    ) -> tuple["Choice", jax.Array]:
        """Returns whether the random iterate has just won, which it must do beyond the noise."""
        score = validation.score(mean)
        error = validation.standard_error(score)
        wins = turn.returns & (HANDICAP * (score + error) < self.bar)
        winner_at = jnp.where(wins, reservoir.kept_at, turn.path_end)
        return self._replace(
            norms=jnp.where(jnp.stack([turn.between, turn.returns]), score, self.norms),
            bar=jnp.where(turn.between, score - error, self.bar),
            winner=jnp.where(turn.returns, wins.astype(jnp.int32), self.winner),
            winner_at=jnp.where(turn.returns, winner_at, self.winner_at),
        ), wins

    def steer(self, turn: Turn, onward: Tree, average: Tree, random: Tree) -> Tree:
        is_lost = norms.distance(self.origin, self.parked) > RADIUS
        point = trees.where(turn.returns, trees.where(is_lost, self.origin, self.parked), onward)
        point = trees.where(turn.between, random, point)
        return trees.where(turn.leaves | turn.is_last, average, point)
