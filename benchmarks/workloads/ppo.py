"""PPO on CartPole, with CleanRL's settings. The score is minus the mean return while it trains."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import random

from benchmarks.harness.workload import Sample, Workload
from benchmarks.models import MLP

CARTS, LENGTH, MINIBATCHES, UPDATES = 4, 128, 4, 16  # Per rollout.
NETWORKS: dict[str, Any] = {"actor": MLP((64, 64), 2, nn.tanh), "critic": MLP((64, 64), 1, nn.tanh)}


class World(NamedTuple):
    carts: jax.Array  # Place, speed, angle, angular speed and age.
    rollouts: jax.Array
    episodes: jax.Array
    steps: Any = None  # The last rollout, in minibatches.


def _fresh(key: jax.Array) -> jax.Array:
    return random.uniform(key, (CARTS, 5), minval=-0.05, maxval=0.05).at[:, 4].set(0)


def _pushed(carts: jax.Array, action: jax.Array) -> jax.Array:
    _, speed, angle, spin, _ = carts.T
    push = (jnp.where(action, 10, -10) + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    torque = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    slopes = jnp.stack([speed, push - torque * jnp.cos(angle) / 22, spin, torque], 1)
    return carts.at[:, :4].add(0.02 * slopes).at[:, 4].add(1)


def _judged(params: Any, carts: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, values = (net.apply(params[name], carts[..., :4]) for name, net in NETWORKS.items())
    return nn.log_softmax(logits), values[..., 0]


def _rollout(params: Any, world: World, key: jax.Array) -> World:
    def act(carts: jax.Array, key: jax.Array) -> Any:
        (policy, value), keys = _judged(params, carts), random.split(key)
        action = random.categorical(keys[0], policy)
        after = _pushed(carts, action)
        ends = (abs(after) > jnp.array([2.4, jnp.inf, 0.2095, jnp.inf, 499])).any(1)
        return jnp.where(ends[:, None], _fresh(keys[1]), after), (
            carts,
            action,
            policy,
            value,
            ends,
        )

    def look_back(later: Any, step: Any) -> Any:
        (next_value, next_advantage), (value, ends) = later, step
        advantage = 1 + 0.99 * jnp.where(ends, 0, next_value + 0.95 * next_advantage) - value
        return (value, advantage), advantage

    keys = random.split(key, LENGTH + UPDATES // MINIBATCHES)
    carts, (*steps, ends) = jax.lax.scan(act, world.carts, keys[:LENGTH])
    last = _judged(params, carts)[1], jnp.zeros(CARTS)
    steps.append(jax.lax.scan(look_back, last, (steps[-1], ends), reverse=True)[1])
    order = jax.vmap(lambda key: random.permutation(key, CARTS * LENGTH))(keys[LENGTH:])
    steps = [x.reshape(-1, *x.shape[2:])[order.reshape(UPDATES, -1)] for x in steps]
    return World(carts, world.rollouts + 1, world.episodes + ends.sum(), steps)


def _collect(params: Any, world: World | None, sample: Sample) -> World:
    if world is None:
        return _rollout(params, World(_fresh(sample.key), jnp.int32(0), jnp.int32(0)), sample.key)
    is_due = (sample.step % UPDATES == 0) & (sample.step > 0)
    return jax.lax.cond(is_due, lambda: _rollout(params, world, sample.key), lambda: world)


def _loss(params: Any, sample: Sample) -> jax.Array:
    carts, action, old, old_value, advantage = (
        x[sample.step % UPDATES] for x in sample.batch.steps
    )
    policy, value = _judged(params, carts)
    ratio = jnp.exp(jnp.take_along_axis(policy - old, action[:, None], 1)[:, 0])
    standard = nn.standardize(advantage)
    surrogate = jnp.minimum(ratio * standard, ratio.clip(0.8, 1.2) * standard)
    entropy = -(jnp.exp(policy) * policy).sum(1)
    return jnp.mean(0.25 * (value - old_value - advantage) ** 2 - surrogate - 0.01 * entropy)


def _start(key: jax.Array) -> Any:
    keys = dict(zip(NETWORKS, random.split(key), strict=True))
    params = {name: net.init(keys[name], jnp.zeros(4)) for name, net in NETWORKS.items()}
    params["actor"]["params"]["head"]["kernel"] *= 0.01
    return params


def _score(_: Any, world: World, __: Any) -> jax.Array:
    return -world.rollouts * CARTS * LENGTH / world.episodes


def ppo() -> Workload:
    usual = {"clip": 0.5, "eps": 1e-5}
    return Workload(_start, _loss, _score, 120 * UPDATES, 2.5e-4, usual=usual, collect=_collect)
