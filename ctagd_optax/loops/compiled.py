"""A whole run as one compiled loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ctagd_optax.common import checks, norms, states, trees
from ctagd_optax.common.branching import in_place
from ctagd_optax.common.trees import Tree
from ctagd_optax.inspection import diagnostics, eval_params
from ctagd_optax.loops import objective, programs
from ctagd_optax.loops.batch import apply_gradient, refuse_accumulation, samplers, wants_repeat
from ctagd_optax.loops.progress import stops
from ctagd_optax.variance_reduction.samples import Key, check_key, key_at, key_data


class MinimizeResult(NamedTuple):
    """What `minimize` returns, and takes in place of `params` to go on."""

    params: Tree  # The answer, as from `eval_params`.
    opt_state: optax.OptState
    history: dict[str, Any]
    last_params: Tree  # The point at which to go on with `opt_state`.


def minimize(
    grad_fn: Callable[[Tree, jax.Array], Any],
    params: Tree | MinimizeResult,
    tx: optax.GradientTransformation,
    steps: int,
    *,
    key: Key | None = None,
    monitor: Callable[[Tree], Any] | None = None,
    records: int = 100,
    progress: bool = True,
) -> MinimizeResult:
    """A compiled loop of at most `steps` updates, which stops when `tx` is done.

    Args:
        grad_fn: From params and a random key to a gradient, or to `(loss, gradient)` as from
            `jax.value_and_grad`, which `optax.lbfgs` needs. One key must mean one sample.
        params: The starting point, or an earlier result to go on from with new samples. Its state
            is kept if it is of the kind that `tx` makes; otherwise `tx` starts at its answer.
        tx: Any Optax optimizer.
        steps: The largest number of updates, as a Python int. Each calls `grad_fn` once, apart
            from any line search.
        key: Seeds the samples. By default they follow `sample_key`, or seed 0 if `tx` has no key.
        monitor: A function of the answer so far, such as a test loss, to record in the history.
        records: The most entries that the history has, evenly spaced and ending with the run.
        progress: Whether a run of more than a few seconds reports to a terminal or a notebook.
            Under `jit` it does not.

    Returns:
        `.params`, `.opt_state`, `.last_params` and `.history`: a dict of arrays that holds the
        `diagnostics`, the `"steps"` and `"samples"` used since the first call, the `"monitor"`,
        and the last `"gradient_norm"` and `"loss"`, if there is one.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, ctagd_optax as co
        >>> loss = jax.value_and_grad(lambda x, key: jnp.sum((x - 1) ** 2) / 2)
        >>> result = co.minimize(loss, jnp.zeros(1), optax.sgd(0.5), steps=3)
        >>> print(result.params, result.history["steps"])
        [0.875] [1 2 3]
        >>> print(co.minimize(loss, result, optax.lbfgs(), steps=5).params)
        [1.]
    """
    for name, value in (("steps", steps), ("records", records)):
        checks.static_count(name, value, minimum=1)
    steps, records = int(steps), min(int(records), int(steps))
    run = _first_run(params, tx)
    refuse_accumulation(run.opt_state)
    stream = _stream(key, run.opt_state)

    gradient, first = programs.traced(
        lambda params, sample: grad_fn(params, key_at(stream, sample)), run.params, run.sample
    )
    if objective.evaluate(lambda _: first, run.params)[1]:
        run = run._replace(last=run.last | {"loss": jnp.zeros((), first[0].dtype)})
    record, entry = programs.traced(functools.partial(_record, monitor=monitor), run)
    history = jax.tree.map(lambda x: jnp.zeros((records, *x.shape), x.dtype), entry)
    ends = jnp.array([steps * (i + 1) // records for i in range(records)], jnp.int32)
    step = functools.partial(_step, gradient, tx)
    advance = functools.partial(_advance, step, record, ends, run.steps)

    carry = run, history, trees.new_count()
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(carry)):
        carry = advance(carry, steps)
    else:
        carry = jax.tree.map(jnp.copy, carry)
        program = programs.compiled(advance, carry, np.int32(steps))
        for stop in stops(steps) if progress else [steps]:
            carry = jax.block_until_ready(program(carry, np.int32(stop)))
    run, history, _ = carry
    return MinimizeResult(_answer(run.opt_state, run.params), run.opt_state, history, run.params)


_answer = jax.jit(eval_params)


class _Run(NamedTuple):
    params: Tree
    opt_state: optax.OptState
    steps: jax.Array
    sample: jax.Array
    is_repeat: jax.Array
    last: dict[str, jax.Array]  # What the history says of the last gradient.


def _first_run(start: Tree | MinimizeResult, tx: optax.GradientTransformation) -> _Run:
    earlier = start if isinstance(start, MinimizeResult) else None
    params = earlier.params if earlier else start
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    opt_state, steps, sample = tx.init(params), trees.new_count(), trees.new_count()
    if earlier:
        steps, sample = earlier.history["steps"][-1], earlier.history["samples"][-1]
        kind: object = jax.tree.structure(earlier.opt_state)
        if kind == jax.tree.structure(opt_state):
            params, opt_state = earlier.last_params, earlier.opt_state
    last = {"gradient_norm": jnp.zeros((), trees.wide_dtype(params))}
    return _Run(params, opt_state, steps, sample, jnp.asarray(wants_repeat(opt_state)), last)


def _stream(key: Key | None, opt_state: optax.OptState) -> jax.Array:
    if key is None and (own := samplers(opt_state)):
        return own[0].key
    key = 0 if key is None else key
    check_key(key)
    return key_data(key, stream=0)


def _step(gradient: Callable[..., Any], tx: Any, run: _Run, is_recorded: jax.Array) -> _Run:
    grads, extra = objective.evaluate(lambda params: gradient(params, run.sample), run.params)
    try:
        params, state = apply_gradient(tx, grads, run.params, run.opt_state, run.is_repeat, **extra)
    except TypeError as error:
        if extra or "'value" not in str(error):
            raise
        raise ValueError(
            "`tx` needs the loss: make `grad_fn` with `jax.value_and_grad`, not `jax.grad`."
        ) from error
    # Only once: a wrapper that rejects the update would ask for a bad sample for ever.
    repeat = wants_repeat(state) & ~run.is_repeat
    size = in_place(
        is_recorded | _is_done(state, params),
        lambda _: norms.norm(jax.tree.map(abs, grads)).value,
        run.last["gradient_norm"],
    )
    last = {"gradient_norm": size} | ({"loss": extra["value"]} if extra else {})
    return _Run(params, state, run.steps + 1, trees.count_if(~repeat, run.sample), repeat, last)


def _record(run: _Run, monitor: Callable[[Tree], Any] | None) -> dict[str, Any]:
    record = diagnostics(run.opt_state) | run.last | {"steps": run.steps, "samples": run.sample}
    if monitor is not None:
        record["monitor"] = monitor(eval_params(run.opt_state, run.params))
    return record


type _Carry = tuple[_Run, dict[str, Any], jax.Array]  # With the history, and the place in it.


def _advance(
    step: Callable[[_Run, jax.Array], _Run],
    record: Callable[[_Run], dict[str, Any]],
    ends: jax.Array,
    earlier_steps: jax.Array,
    carry: _Carry,
    stop: Any,
) -> _Carry:
    """Runs to step `stop` of this call. Entry i of the history is final at step `ends[i]`."""

    def stretch(carry: _Carry) -> _Carry:
        run, history, place = carry
        entry = jnp.sum(ends <= place)
        end = jnp.minimum(ends[entry], stop)
        run = jax.lax.while_loop(
            lambda run: (run.steps < earlier_steps + end) & goes_on(run),
            lambda run: step(run, run.steps + 1 == earlier_steps + end),
            run,
        )
        return run, jax.tree.map(lambda h, x: h.at[entry].set(x), history, record(run)), end

    def goes_on(run: _Run) -> jax.Array:
        # The first update is always made: under a larger budget, a finished state goes on.
        return (run.steps == earlier_steps) | ~_is_done(run.opt_state, run.params)

    return jax.lax.while_loop(lambda carry: carry[2] < stop, stretch, carry)


def _is_done(opt_state: optax.OptState, params: Tree) -> jax.Array:
    """Whether every leaf belongs to a method that has spent its budget."""
    finite = [state for _, state in states.find(opt_state, states.has("is_done"))]
    covered = len(jax.tree.leaves([state.buffer for state in finite]))
    if not finite or covered < len(jax.tree.leaves(params)):
        return jnp.array(False)
    return jnp.stack([state.is_done for state in finite]).all()
