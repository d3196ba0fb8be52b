"""The ways in which users call an optimizer. Each makes a function that times a whole epoch."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

import ctagd_optax as co
from benchmarks.cost.trees import STEPS, Shapes

type Tree = Any
type Optimizer = Any
type Epoch = Callable[[], np.ndarray]  # The seconds of each update.
LANES = 16


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - started, result


def gradients(shapes: Shapes) -> list[Tree]:
    """Three random trees that sum to 0, so that every method sees noise."""
    rng = np.random.default_rng(0)
    a, b = ([rng.standard_normal(shape, np.float32) for shape in shapes.values()] for _ in range(2))
    trees = a, b, [-x - y for x, y in zip(a, b, strict=True)]
    return [dict(zip(shapes, map(jnp.asarray, tree), strict=True)) for tree in trees]


def plain_step(tx: Optimizer, carry: Any, grads: Tree) -> tuple[Tree, Any]:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _has_samples(opt_state: Any) -> bool:
    return "stage" in co.diagnostics(opt_state)


def python_loop(
    start: Callable[[Tree], Any],
    step: Callable[[Any, Tree], Any],
    grads: list[Tree],
    opt_state: Callable[[Any], Any] = lambda carry: carry[1],
) -> Epoch:
    def epoch(samples: list[int]) -> np.ndarray:
        carry, times = jax.block_until_ready(start(jax.tree.map(jnp.copy, grads[0]))), []
        is_asked = not samples and _has_samples(opt_state(carry))
        for t in range(STEPS):
            # STORM gets its sample twice, so that it runs and is paid for. Only the first epoch
            # asks, since that work between two updates would cool the caches.
            if len(samples) == t:
                samples.append(int(np.max(co.sample_index(opt_state(carry)))) if is_asked else t)
            seconds, carry = timed(step, carry, grads[samples[t] % len(grads)])
            times.append(seconds)
        return np.array(times)

    return functools.partial(epoch, [])


def _with_state(tx: Optimizer) -> Callable[[Tree], Any]:
    return lambda params: (params, tx.init(params))


def compiled_step(tx: Optimizer, grads: Tree) -> Any:
    step = jax.jit(functools.partial(plain_step, tx), donate_argnums=0)
    return step.lower(jax.eval_shape(_with_state(tx), grads), grads).compile()


def jitted(tx: Optimizer, grads: list[Tree], step: Any = None) -> Epoch:
    step = step or jax.jit(functools.partial(plain_step, tx), donate_argnums=0)
    return python_loop(_with_state(tx), step, grads)


def train_state(tx: Optimizer, grads: list[Tree]) -> Epoch:
    return python_loop(
        lambda params: TrainState.create(apply_fn=None, params=params, tx=tx),
        jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0),
        grads,
        lambda state: state.opt_state,
    )


def nnx_optimizer(tx: Optimizer, grads: list[Tree]) -> Epoch:
    def as_model(tree: Tree) -> nnx.Module:
        return nnx.Dict({name: nnx.Param(leaf) for name, leaf in tree.items()})

    def start(params: Tree) -> Any:
        model = as_model(params)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(carry: Any, grads: Tree) -> Any:
        carry[1].update(carry[0], nnx.state(as_model(grads)))
        return carry

    return python_loop(start, nnx.jit(step, donate_argnums=0), grads, lambda c: c[1].opt_state)


def vmapped(tx: Optimizer, grads: list[Tree]) -> Epoch:
    """The same number of entries in all, split over the runs."""
    lanes = jax.tree.map(lambda leaf: leaf.reshape(LANES, -1, leaf.shape[-1] // 2), grads)
    step = jax.jit(jax.vmap(functools.partial(plain_step, tx)), donate_argnums=0)
    return python_loop(jax.vmap(_with_state(tx)), step, lanes)


def sharded(tx: Optimizer, grads: list[Tree]) -> Epoch:
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    return jitted(tx, jax.device_put(grads, NamedSharding(mesh, PartitionSpec("rows"))))


def _noisy_gradient(params: Tree, key: jax.Array) -> Tree:
    """As cheap as a gradient can be, since every method's time includes it."""
    noise = 4 * jax.random.normal(key)
    return jax.tree.map(lambda leaf: leaf + noise, params)


def minimized(tx: Optimizer, grads: list[Tree]) -> Epoch:
    """A whole call, which traces its functions anew, of five epochs."""
    arguments = _noisy_gradient, grads[0], tx, 5 * STEPS
    run = functools.partial(co.minimize, *arguments, records=10, progress=False)
    return lambda: np.array([timed(run)[0] / (5 * STEPS)])


def batch_stepped(tx: Optimizer, grads: list[Tree]) -> Epoch:
    """Per gradient, of which a batch may take two."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: Any, t: int) -> Any:
        return co.batch_step(tx, lambda p: _noisy_gradient(p, jax.random.key(t)), *carry)

    def epoch() -> np.ndarray:
        carry = jax.block_until_ready(_with_state(tx)(jax.tree.map(jnp.copy, grads[0])))
        used, times, first = 0, [], int(co.diagnostics(carry[1]).get("gradients", 0))
        while used < STEPS:
            seconds, carry = timed(step, carry, used)
            times.append(seconds)
            has_count = hasattr(carry[1], "samples")
            used = int(carry[1].samples.gradients) - first if has_count else used + 1
        return np.array([sum(times) / used])

    return epoch


INTERFACES = {
    "a jitted step": jitted,
    "`TrainState`": train_state,
    "`nnx.Optimizer`": nnx_optimizer,
    "`minimize`": minimized,
    "`batch_step`": batch_stepped,
    f"`vmap` over {LANES} runs": vmapped,
    "sharded": sharded,
}
