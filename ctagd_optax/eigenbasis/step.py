"""What runs on each update of eigentune, and how often."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ctagd_optax.common import branching, norms, trees
from ctagd_optax.common.trees import Tree, like, widen
from ctagd_optax.eigenbasis import placement
from ctagd_optax.eigenbasis.chunks import overwritten
from ctagd_optax.eigenbasis.factors import Factors, Sample
from ctagd_optax.eigenbasis.layout import Layout, stack, unstack
from ctagd_optax.eigenbasis.means import Means, Now, Settings
from ctagd_optax.eigenbasis.regression import probe, relative_slopes
from ctagd_optax.eigenbasis.scales import Divisors
from ctagd_optax.eigenbasis.state import EigentuneState

EARLY_UPDATES = 40  # The curvature is not used in these. Each such stretch spaces rare work by 1.
OBSERVE_EVERY = 8
FACTOR_DECAY = 0.92  # Per update,
FACTOR_SHARE = 0.15  # but no gradient has more than this share.
GAIN_LIMIT = 2.0  # On a matrix's curvature over that of all of them, and on its inverse.

type Stacks = dict[str, Factors]  # By a group's name.


@jax.jit
def step(
    state: EigentuneState, grads: Tree, params: Tree, settings: Settings
) -> tuple[Tree, EigentuneState]:
    if not Layout.of(state.forms).groups:
        return grads, state._replace(updates=trees.count_if(True, state.updates))
    plain = placement.unboxed((state, grads, params))
    results = placement.sharded_like((plain[2], plain[0]), _update, *plain, settings)
    directions, state = placement.boxed_like(results, (grads, state))
    return trees.as_updates(directions, grads, params), state


def _update(
    state: EigentuneState, grads: Tree, params: Tree, settings: Settings
) -> tuple[Tree, EigentuneState]:
    layout = Layout.of(state.forms)
    entries, groups = layout.by_name(grads), layout.groups
    gradients = {group.name: stack(leaves, entries) for group, leaves in groups.items()}
    largest = jax.lax.stop_gradient(norms.largest(lambda entry: entry, gradients))
    is_finite = jnp.isfinite(largest)
    count = trees.count_if(is_finite, state.updates)
    peak, size = state.peak.after(largest, count)
    largest, size = (jnp.clip(jnp.where(is_finite, x, 1), 1e-37, 1e37) for x in (largest, size))
    now = Now(jnp.maximum(count, 1), largest, size, settings).cast(size.dtype)

    means, divisors = {}, {}
    for group in groups:
        name = group.name
        means[name], divisors[name] = state.means[name].after(gradients[name], group, now)
    peak, means = trees.where(is_finite, (peak, means), (state.peak, state.means))

    longest = jnp.minimum(-(-count // EARLY_UPDATES), jnp.asarray(settings.turn_every, jnp.int32))
    gap = jnp.clip(longest, 1, OBSERVE_EVERY)
    turns = count % (jnp.maximum(longest // gap, 1) * gap) == 0
    seen = {name: (gradients[name], divisors[name], means[name].slow) for name in means}
    factors = branching.differentiable(
        is_finite & (count % gap == 0),
        functools.partial(_observed, layout),
        state.factors,
        *(seen, layout.by_name(params), now, gap, turns),
    )

    power = jnp.where(count <= EARLY_UPDATES, 0, now.settings.curvature_power)
    gains, direction = _gains(factors, 2 * power, layout), functools.partial(_direction, power / 2)
    steps: dict[str, jax.Array] = {}
    for group, leaves in groups.items():
        stacks = (each.get(group.name) for each in (gradients, means, factors, gains))
        new = overwritten(direction, group, layout, *stacks, share=1 / 4)
        steps |= unstack(leaves, placement.whole_if_short(new) if group.columns == 1 else new)
    directions = layout.as_tree(trees.zero_unless(is_finite, widen(steps)), params)
    drops = state.drops.after(is_finite)
    return drops.or_nan(directions), EigentuneState(count, drops, peak, state.forms, means, factors)


def _observed(
    layout: Layout,
    factors: Stacks,
    seen: Mapping[str, Any],
    weights: Mapping[str, jax.Array],
    now: Now,
    gap: jax.Array,
    turns: jax.Array,
) -> Stacks:
    def observed(
        one: Factors, gradient: jax.Array, divisors: Divisors, slow: jax.Array, probes: Any
    ) -> Factors:
        t, _, _, (_, _, b3, _, slow_weight, *_) = now.cast(one.level.dtype)
        own = jnp.minimum(1 - FACTOR_DECAY ** like(gap, t), FACTOR_SHARE), 1 - b3 ** like(gap, t)
        share, slow_share = (jnp.maximum(1 / t, each) for each in own)
        of_noise = jnp.maximum(slow_weight, 0.1) ** 2 * (1 - b3) / (1 + b3)
        persistence = jnp.mean(like(slow, t) ** 2) / of_noise
        sample = Sample(like(divisors.held(gradient), gradient), probes, persistence)
        return one.observed(sample, share, slow_share)

    new = {}
    for group, leaves in layout.groups.items():
        tall = [leaf.as_matrices(widen(weights[leaf.name])) for leaf in leaves]
        probes = [
            jnp.concatenate([probe(x) for x in side]) for side in (tall, [x.mT for x in tall])
        ]
        stacks = factors[group.name], *seen[group.name], probes
        new[group.name] = overwritten(observed, group, layout, *stacks)
    return branching.differentiable(turns, functools.partial(_turned, layout), new)


def _turned(layout: Layout, factors: Stacks) -> Stacks:
    return {g.name: overwritten(Factors.turned, g, layout, factors[g.name]) for g in layout.groups}


def _gains(factors: Stacks, power: jax.Array, layout: Layout) -> dict[str, jax.Array]:
    """Of the matrices that have a basis. The flatter ones take the longer steps."""
    names = [group.name for group in layout.groups if any(group.bases)]
    if not names:
        return {}
    fits = [jax.vmap(Factors.regression)(factors[name]) for name in names]
    covariance, variance = (jnp.concatenate([like(fit[i], power) for fit in fits]) for i in (0, 1))
    gains = relative_slopes(covariance, variance, GAIN_LIMIT) ** -power
    return dict(zip(names, jax.lax.split(gains, [len(fit[0]) for fit in fits]), strict=True))


def _direction(
    power: jax.Array, gradient: jax.Array, means: Means, factors: Factors, gain: Any
) -> jax.Array:
    """With no basis it is Adam's. With no gradient an entry comes to rest, as Adam's does."""
    momentum = means.momentum
    step = plain = jnp.clip(momentum, -1, 1)
    if gain is not None:
        step = factors.direction(momentum, *(like(x, factors.level) for x in (gain, power)))
    return jnp.where(gradient == 0, plain / 2, like(step, momentum))
