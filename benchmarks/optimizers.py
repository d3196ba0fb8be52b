"""Who competes, and which of their settings are tuned. To add an optimizer, add it to `METHODS`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ctagd_optax as co
from benchmarks.soap import soap

type Optimizer = optax.GradientTransformation
type Settings = dict[str, Any]

EPOCHS = 8  # In a run, for the methods that need them.
NO_CLIPPING = 1e30
# Per setting; a search starts from the first value.
RECIPE = {"warm_up": (0.05, 0.25), "weight_decay": (0.1, 0.3, 0.01)}
_BASELINE = RECIPE | {"clip": (1.0, NO_CLIPPING)}


class Run(NamedTuple):
    rate: optax.Schedule
    steps: int
    seed: Any


def linear(elapsed: Any) -> Any:
    return 1 - elapsed


def cosine(elapsed: Any) -> Any:
    return jnp.cos(jnp.pi / 2 * elapsed) ** 2


class Method(NamedTuple):
    make: Callable[..., Optimizer]  # From a `Run` and the method's own settings.
    choices: Mapping[str, tuple[float, ...]]
    decay: Callable[[Any], Any] = linear
    relative_rate: float = 1.0  # Where its search starts, over AdamW's usual rate.

    def optimizer(
        self,
        steps: int,
        seed: Any,
        rate: Any,
        horizon: Any,
        warm_up: Any = 0.0,
        final: Any = 0.0,
        clip: Any = None,
        head_rate: Any = None,
        **settings: Any,
    ) -> Optimizer:
        """The rate rises for a share `warm_up` of the horizon, then decays to a share `final`."""

        def schedule(t: Any) -> Any:
            peak_at = jnp.maximum(warm_up * horizon, 1)
            elapsed = jnp.maximum(t + 1 - peak_at, 0) / (horizon + 1 - peak_at)
            shape = jnp.minimum((t + 1) / peak_at, final + (1 - final) * self.decay(elapsed))
            return jnp.where(t < horizon, rate * shape, 0)

        return optax.chain(
            optax.identity() if clip is None else optax.clip_by_global_norm(clip),
            self.make(Run(schedule, steps, seed), **settings),
            _scale(head_rate, _named("head")),
        )


def _named(*names: str) -> Callable[[Any], Any]:
    def is_named(path: Any, _: Any) -> bool:
        return any(getattr(key, "key", None) in names for key in path)

    return functools.partial(jax.tree.map_with_path, is_named)


def _scale(factor: Any, mask: Callable[[Any], Any]) -> Optimizer:
    return optax.identity() if factor is None else optax.masked(optax.scale(factor), mask)


def muon(rate: Any, weight_decay: Any = 0.1, beta: Any = 0.95, adam_rate: Any = None) -> Optimizer:
    """Optax's. Vectors, embeddings and the head go to AdamW, at `adam_rate` times the rate."""

    def is_adams(params: Any) -> Any:
        outer = _named("embedding", "position", "head")(params)
        return jax.tree.map(lambda leaf, is_outer: is_outer or leaf.ndim < 2, params, outer)

    def axes(leaf: Any, is_adams: bool) -> Any:
        rows = tuple(range(leaf.ndim - 1))
        return None if is_adams else optax.contrib.MuonDimensionNumbers(rows, leaf.ndim - 1)

    tx = optax.contrib.muon(
        rate,
        beta=beta,
        weight_decay=weight_decay,
        adam_b2=0.99,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(axes, params, is_adams(params)),
        consistent_rms=0.2,  # Puts both its parts on AdamW's scale.
    )
    return tx if adam_rate is None else optax.chain(tx, _scale(adam_rate, is_adams))


def _of_rate(factory: Callable[..., Optimizer]) -> Callable[..., Optimizer]:
    return lambda run, **settings: factory(run.rate, **settings)


def _sgd(rate: Any, weight_decay: Any = 0.1) -> Optimizer:
    """Its L2 term shrinks the weights about as AdamW's `weight_decay` does."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay / 1000), optax.sgd(rate, momentum=0.9)
    )


def _schedule_free(rate: Any, **settings: Any) -> Optimizer:
    return optax.contrib.schedule_free(optax.adamw(rate, b1=0, **settings), rate)


BASES = {
    "SGD": Method(_of_rate(_sgd), {}, relative_rate=10),
    "AdamW": Method(_of_rate(optax.adamw), _BASELINE | {"b1": (0.9, 0.8), "b2": (0.99, 0.95)}),
    "Muon": Method(
        _of_rate(muon), _BASELINE | {"beta": (0.9, 0.8, 0.95), "adam_rate": (1, 0.3, 3)}
    ),
}
WRAPPERS: dict[str, Callable[[Optimizer, int], Optimizer]] = {
    "CT-AGD": co.curvature_tuned,
    "paper CT-AGD": functools.partial(co.curvature_tuned, variant="paper"),
    "CT-AGD, no Newton step": functools.partial(co.curvature_tuned, newton_rate=0.0),
    "centroid Newton": co.centroid_newton,
    "averaged": lambda base, _: co.averaged(base),
}


def _wrapped(base: Method, wrap: Callable[[Optimizer, int], Optimizer]) -> Method:
    return base._replace(make=lambda run, **x: wrap(base.make(run, **x), run.steps // EPOCHS))


_EIGENTUNE = Method(_of_rate(co.eigentune), RECIPE)
METHODS: dict[str, Method] = {
    **BASES,
    **{f"{name}, cosine": base._replace(decay=cosine) for name, base in BASES.items()},
    **{f"{b}, {w}": _wrapped(BASES[b], wrap) for b in BASES for w, wrap in WRAPPERS.items()},
    "AdamW, schedule-free": Method(_of_rate(_schedule_free), {}, relative_rate=2),
    "SOAP": Method(
        _of_rate(soap),
        _BASELINE | {"b1": (0.9, 0.8, 0.95), "b2": (0.95, 0.99), "frequency": (10, 5)},
    ),
    "eigentune": _EIGENTUNE,
    "eigentune, averaged": _wrapped(_EIGENTUNE, WRAPPERS["averaged"]),
    "Prodigy, cosine": Method(_of_rate(optax.contrib.prodigy), {}, cosine),
    "adaptive_vr": Method(lambda run: co.adaptive_vr(run.steps, run.seed), {}),
    "anytime_vr": Method(lambda run: co.anytime_vr(run.seed), {}),
    "adaptive_vr, eigentune": Method(
        lambda run: co.adaptive_vr(run.steps, run.seed, direction=co.scale_by_eigentune()), {}
    ),
    "anytime_vr, eigentune": Method(
        lambda run: co.anytime_vr(run.seed, direction=co.scale_by_eigentune()), {}
    ),
}
