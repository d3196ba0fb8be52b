"""Who competes. Only the rate is tuned; a base has the same other settings wherever it is used."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

import ctagd_optax as co
from benchmarks.convergence.training import Trainer
from benchmarks.convergence.workloads import Workload
from ctagd_optax.epoch_newton.ctagd import MIN_CURVATURE

Optimizer: TypeAlias = optax.GradientTransformation
WEIGHT_DECAY = 0.1  # Decoupled, for AdamW and Muon.
L2 = 1e-4  # For SGD.


def _muon_axes(params: Any) -> Any:
    def axes(path: Any, leaf: jax.Array) -> Any:
        if leaf.ndim < 2 or path[0].key in ("embedding", "position", "head"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)


def muon(rate: Any, weight_decay: Any = WEIGHT_DECAY, beta: Any = 0.95) -> Optimizer:
    return optax.contrib.muon(
        rate,
        beta=beta,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=_muon_axes,
        consistent_rms=0.2,  # Lets one rate serve both its parts.
    )


BASES: dict[str, Callable[[optax.Schedule], Optimizer]] = {
    "SGD": lambda rate: optax.sgd(rate, momentum=0.9),
    "AdamW": lambda rate: optax.adamw(rate, weight_decay=WEIGHT_DECAY),
    "Muon": muon,
}


class Clock(NamedTuple):
    steps_per_epoch: int
    horizon: int  # In steps. Only the cosine schedule is told it.

    @property
    def warm_up(self) -> int:
        return self.steps_per_epoch // 2


def constant(rate: ArrayLike, clock: Clock) -> optax.Schedule:
    return lambda count: rate * optax.linear_schedule(0, 1, clock.warm_up)(count)


def cosine(rate: ArrayLike, clock: Clock) -> optax.Schedule:
    shape = optax.warmup_cosine_decay_schedule(0, 1, clock.warm_up, clock.horizon)
    return lambda count: rate * shape(count)


def sawtooth(rate: ArrayLike, clock: Clock) -> optax.Schedule:
    """What CT-AGD does to the rate while γ sits at λ_min."""

    def schedule(count: Any) -> Any:
        epoch, t = divmod(count, clock.steps_per_epoch)
        gamma = 1 - (1 - MIN_CURVATURE) * (epoch > 0) * (1 - t / clock.steps_per_epoch)
        return constant(rate, clock)(count) / gamma

    return schedule


class Method(NamedTuple):
    base: str
    schedule: Callable[[ArrayLike, Clock], optax.Schedule] = constant
    wrap: Callable[..., Optimizer] = lambda base, _: base

    def optimizer(self, clock: Clock, rate: ArrayLike, **settings: Any) -> Optimizer:
        base = BASES[self.base](self.schedule(rate, clock))
        tx = self.wrap(base, clock.steps_per_epoch, **settings)
        # L2 is part of the loss, and so of the curvature.
        return optax.chain(optax.add_decayed_weights(L2), tx) if self.base == "SGD" else tx


def trainer(workload: Workload, method: Method) -> Trainer:
    clock = Clock(workload.steps_per_epoch, workload.epochs * workload.steps_per_epoch)
    return Trainer(workload, functools.partial(method.optimizer, clock))


class ScheduleFree(Method):
    def optimizer(self, clock: Clock, rate: Any, **settings: Any) -> Optimizer:
        return optax.contrib.schedule_free_adamw(rate, clock.warm_up, weight_decay=WEIGHT_DECAY)


class NoMomentum(Method):
    """As in schedule-free AdamW, the pull towards the average is the only momentum."""

    def optimizer(self, clock: Clock, rate: Any, **settings: Any) -> Optimizer:
        base = optax.adamw(constant(rate, clock), b1=0, weight_decay=WEIGHT_DECAY)
        return co.centroid_newton(base, clock.steps_per_epoch, momentum=0.9)


class EmaState(NamedTuple):
    buffer: Any
    ema: Any
    base: Any

    def answer(self, params: Any) -> Any:
        return self.buffer

    def diagnostics(self) -> dict[str, jax.Array]:
        return {}


def with_ema(base: Optimizer, _: int, decay: Any = 0.995) -> Optimizer:
    """The stock rival to averaging: the answer is `optax.ema` of the weights."""
    ema = optax.ema(decay)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, EmaState]:
        updates, inner = base.update(grads, state.base, params)
        average, ema_state = ema.update(optax.apply_updates(params, updates), state.ema)
        return updates, EmaState(average, ema_state, inner)

    return optax.GradientTransformation(lambda p: EmaState(p, ema.init(p), base.init(p)), update)


_published = functools.partial(co.curvature_tuned, variant="paper")

BASELINES = {
    **{f"{b}, {s.__name__}": Method(b, s) for b in BASES for s in (constant, cosine)},
    "AdamW, schedule-free": ScheduleFree("AdamW"),
    **{f"{b}, ema": Method(b, wrap=with_ema) for b in BASES},
}
OURS = {
    **{f"{b}, paper CT-AGD": Method(b, wrap=_published) for b in ("SGD", "AdamW")},
    **{f"{b}, practical CT-AGD": Method(b, wrap=co.curvature_tuned) for b in ("SGD", "AdamW")},
    **{f"{b}, centroid Newton": Method(b, wrap=co.centroid_newton) for b in BASES},
    "AdamW, no momentum, centroid Newton": NoMomentum("AdamW"),
}
ABLATIONS = {
    "SGD, sawtooth": Method("SGD", sawtooth),
    "SGD, paper CT-AGD, no Newton step": Method(
        "SGD", wrap=functools.partial(_published, newton_rate=0.0)
    ),
}
METHODS = BASELINES | OURS | ABLATIONS
