import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ctagd_optax as co
from ctagd_optax.epoch_newton.quantile import Count, _position, clipped_quantile, count_true

LOWER, UPPER = 0.25, 64.0
# A few layouts only, since each compiles once.
LAYOUTS = [[()], [(0,), (2,)], [(3, 4), (), (0, 5), (9,)], [(40,), (2, 3, 5)]]
compiled = jax.jit(clipped_quantile, static_argnames="skips_zeros")


@pytest.mark.parametrize("width", [32, 64])
@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_equals_numpy(width, float64, data):
    dtype = np.dtype(f"float{width}")
    entries = st.sampled_from([LOWER, UPPER, 1.0, 0.0]) | st.floats(
        -1, 100, width=width, allow_subnormal=False
    )
    shapes = data.draw(st.sampled_from(LAYOUTS))
    leaves = [data.draw(arrays(dtype, shape, elements=entries)) for shape in shapes]
    q = data.draw(st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 1, width=width))
    values = np.concatenate([leaf.ravel() for leaf in leaves]).astype(np.float64)
    if skips_zeros := data.draw(st.booleans()):
        values = values[values > 0]

    found = compiled(leaves, q, LOWER, UPPER, skips_zeros=skips_zeros, default=-1.0)
    assert found.value.dtype == dtype
    if not values.size:
        assert found.value == -1
        return
    # Only the position q·(n − 1) is rounded.
    slack = 4 * np.finfo(dtype).eps
    low, high = np.quantile(values.clip(LOWER, UPPER), np.clip([q - slack, q + slack], 0, 1))
    assert low * (1 - slack) <= float(found.value) <= high * (1 + slack)
    assert found.share_at_lower == pytest.approx(np.mean(values <= LOWER))
    assert found.share_at_upper == pytest.approx(np.mean(values >= UPPER))


@pytest.mark.parametrize("q", [0.0, 0.125, 0.5, 0.875, 1.0])
def test_finds_the_exact_order_statistic_of_large_leaves(q):
    values = np.random.default_rng(0).lognormal(size=2**18 + 1).astype(np.float32)
    leaves = [values[:100_000].reshape(100, 1000), values[100_000:]]
    assert compiled(leaves, q, 1e-9, 1e9).value == np.sort(values)[int(q * 2**18)]


def test_counts_and_ranks_pass_int32():
    size = Count(jnp.int32(2**17), jnp.int32(5))  # 2³³ + 5
    first, last = (_position(jnp.float32(q), size)[0] for q in (0, 1))
    assert first.value(jnp.float32) == 1
    assert last.minus(size, jnp.float32) == 0
    assert Count(size.high - 1, size.low + 2**16 - 1).minus(size, jnp.float32) == -1


def test_a_leaf_past_uint32_is_counted_in_parts():
    program = jax.make_jaxpr(count_true)(jax.ShapeDtypeStruct((4, 2**30), bool))
    first_sum = next(eqn for eqn in program.eqns if eqn.primitive.name == "reduce_sum")
    assert first_sum.outvars[0].aval.shape == (4,)


@pytest.mark.parametrize("variant", ["paper", "practical"])
def test_the_update_neither_sorts_nor_concatenates_large_leaves(variant):
    tx, params = co.ctagd(0.1, 5, variant=variant), [jnp.ones(20_001), jnp.ones(20_003)]
    text = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
    assert "stablehlo.sort" not in text
    assert "40004x" not in text


def test_runs_only_on_the_last_update_under_vmap(monkeypatch):
    calls = []

    def counted(*args, **keywords):
        jax.debug.callback(lambda: calls.append(1))
        return clipped_quantile(*args, **keywords)

    monkeypatch.setattr("ctagd_optax.epoch_newton.factor.clipped_quantile", counted)
    tx, params = co.ctagd(0.1, 4), jnp.ones((3, 37))
    state, update = jax.vmap(tx.init)(params), jax.jit(jax.vmap(tx.update))
    totals = []
    for _ in range(8):
        _, state = update(params, state, params)
        jax.effects_barrier()
        totals.append(len(calls))
    assert list(np.flatnonzero(np.diff([0, *totals]))) == [3, 7]
