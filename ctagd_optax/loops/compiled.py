"""A whole run as one compiled loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ctagd_optax.common import checks, norms, trees
from ctagd_optax.common.branching import when
from ctagd_optax.common.trees import Tree
from ctagd_optax.inspection import diagnostics, eval_params
from ctagd_optax.loops.batch import apply_gradient, refuse_accumulation, wants_repeat
from ctagd_optax.loops.progress import ProgressLine
from ctagd_optax.state_search import WITH_SAMPLES, find
from ctagd_optax.variance_reduction.adaptive_step import AdaptiveState
from ctagd_optax.variance_reduction.samples import Key, check_key, key_at, key_data


class MinimizeResult(NamedTuple):
    """What `minimize` returns."""

    params: Tree  # The answer, as from `eval_params`.
    opt_state: optax.OptState
    history: dict[str, Any]
    last_params: Tree  # The point at which to go on with `opt_state`.


def minimize(
    grad_fn: Callable[[Tree, jax.Array], Tree],
    params: Tree,
    tx: optax.GradientTransformation,
    steps: int,
    *,
    key: Key | None = None,
    monitor: Callable[[Tree], Any] | None = None,
    records: int = 100,
    progress: bool = True,
) -> MinimizeResult:
    """A compiled loop of at most `steps` gradients, which stops when `tx` is done.

    Args:
        grad_fn: From params and a random key to a gradient. One key must mean one sample.
        params: The starting point.
        tx: Any Optax optimizer.
        steps: The largest number of calls of `grad_fn`, as a Python int.
        key: Seeds the samples. By default they follow `sample_key`, or seed 0 if `tx` has no key.
        monitor: A function of the answer so far, such as a test loss, to record in the history.
        records: The most entries that the history has, evenly spaced and ending with the run.
        progress: Whether a run of more than a few seconds reports to standard error.

    Returns:
        `.params`, `.opt_state`, `.last_params` and `.history`: a dict of arrays that holds the
        `diagnostics`, `"steps"` taken, the last `"gradient_norm"` and the `"monitor"`.

    Examples:
        >>> import jax.numpy as jnp, optax, ctagd_optax as co
        >>> result = co.minimize(lambda x, key: x - 1, jnp.zeros(1), optax.sgd(0.5), steps=3)
        >>> print(result.params, result.history["steps"])
        [0.875] [1 2 3]
    """
    for name, value in (("steps", steps), ("records", records)):
        checks.static_count(name, value, minimum=1)
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    opt_state = tx.init(params)
    refuse_accumulation(opt_state)
    samplers = find(opt_state, WITH_SAMPLES)
    if key is None and samplers:
        stream = samplers[0].state.samples.key
    else:
        key = 0 if key is None else key
        check_key(key)
        stream = key_data(key, stream=0)
    run = _compiled(grad_fn, tx, monitor, int(steps), int(records), progress)
    return run(params, opt_state, stream)


@functools.lru_cache(maxsize=4)  # Small, since an entry keeps the data of its `grad_fn` alive.
def _compiled(*options: Any) -> Callable[..., MinimizeResult]:
    return jax.jit(lambda params, state, stream: _run(params, state, stream, *options))


class _Run(NamedTuple):
    params: Tree
    opt_state: optax.OptState
    steps: jax.Array
    sample: jax.Array
    is_repeat: jax.Array
    gradient_norm: jax.Array


def _run(
    params: Tree,
    opt_state: optax.OptState,
    stream: jax.Array,
    grad_fn: Callable[[Tree, jax.Array], Tree],
    tx: optax.GradientTransformation,
    monitor: Callable[[Tree], Any] | None,
    steps: int,
    records: int,
    progress: bool,
) -> MinimizeResult:
    records = min(records, steps)
    ends = [steps * (i + 1) // records for i in range(records)]
    line = ProgressLine(ends)

    def step(end: jax.Array, run: _Run) -> _Run:
        grads = grad_fn(run.params, key_at(stream, run.sample))
        params, opt_state = apply_gradient(tx, grads, run.params, run.opt_state, run.is_repeat)
        # Only once: a wrapper that rejects the update would ask for a bad sample for ever.
        repeat = wants_repeat(opt_state) & ~run.is_repeat
        size = when(
            (run.steps + 1 == end) | _is_done(opt_state, params),
            lambda _: norms.norm(jax.tree.map(_real, grads)).value,
            run.gradient_norm,
        )
        return _Run(
            params, opt_state, run.steps + 1, trees.count_if(~repeat, run.sample), repeat, size
        )

    def stretch(run: _Run, end: jax.Array) -> tuple[_Run, dict[str, Any]]:
        run = jax.lax.while_loop(
            lambda run: (run.steps < end) & ~_is_done(run.opt_state, run.params),
            functools.partial(step, end),
            run,
        )
        if progress:
            is_milestone = jnp.isin(end, jnp.array(line.milestones, jnp.int32))
            jax.lax.cond(is_milestone, lambda: jax.debug.callback(line.advance), lambda: None)
        record = diagnostics(run.opt_state) | {
            "steps": run.steps,
            "gradient_norm": run.gradient_norm,
        }
        if monitor is not None:
            record["monitor"] = monitor(eval_params(run.opt_state, run.params))
        return run, record

    zero = trees.new_count()
    start = _Run(
        params, opt_state, zero, zero, jnp.array(False), jnp.zeros((), trees.wide_dtype(params))
    )
    if progress:
        jax.debug.callback(line.start)
    run, history = jax.lax.scan(stretch, start, jnp.array(ends, jnp.int32))
    return MinimizeResult(
        eval_params(run.opt_state, run.params), run.opt_state, history, run.params
    )


def _real(leaf: jax.Array) -> jax.Array:
    return abs(leaf) if jnp.iscomplexobj(leaf) else leaf


def _is_done(opt_state: optax.OptState, params: Tree) -> jax.Array:
    """Whether every leaf belongs to a method that has spent its budget."""
    states = [found.state for found in find(opt_state, (AdaptiveState,))]
    covered = len(jax.tree.leaves([state.average for state in states]))
    if not states or covered < len(jax.tree.leaves(params)):
        return jnp.array(False)
    return jnp.stack([state.diagnostics()["done"] for state in states]).all()
