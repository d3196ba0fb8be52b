import math
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ctagd_optax as co
from tests.conformance.methods import (
    IN_A_BASIS,
    METHODS,
    every_method,
    gradient,
    loop,
    optimizer,
    plain_outcome,
    start,
    step_function,
)
from tests.driving import assert_close

OFFSETS = (np.arange(8, dtype=np.float32) - 3.5) / 64  # Each device's batch; they average to 0.
SPECS = {"b": P("x"), "s": P(), "w": P("x", None)}


def mean_gradient(offset):
    def grad_fn(params, t):
        return jax.lax.pmean(jax.tree.map(lambda g: g + offset, gradient(params, t)), "x")

    return grad_fn


@every_method
def test_pmap_replicas_stay_identical(name):
    tx = optimizer(name)
    step = jax.pmap(
        lambda p, s, t, offset: step_function(tx, mean_gradient(offset))(p, s, t),
        "x",
        in_axes=(0, 0, None, 0),
    )
    stacked = jax.tree.map(lambda x: np.stack([x] * 8), (start(), tx.init(start())))
    params, state = jax.device_get(loop(lambda *args: step(*args, OFFSETS), *stacked))
    for leaf in jax.tree.leaves((params, state)):
        assert (leaf == leaf[0]).all()
    result = jax.tree.map(lambda leaf: leaf[0], (params, co.eval_params(state, params)))
    assert_close(result, plain_outcome(name), 2e-3)


@every_method
def test_shard_map_with_a_batch_on_each_device(name):
    tx, mesh = optimizer(name), jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P(), P("x")), out_specs=P())
    def step(params, state, t, offset):
        return step_function(tx, mean_gradient(offset[0]))(params, state, t)

    replicated = jax.device_put((start(), tx.init(start())), NamedSharding(mesh, P()))
    params, state = loop(lambda *args: step(*args, OFFSETS), *replicated)
    assert_close((params, co.eval_params(state, params)), plain_outcome(name), 2e-3)


@pytest.mark.parametrize("name", ["ctagd", "anytime_vr"])
def test_batch_step_under_shard_map_with_an_aux_per_device(name):
    tx, mesh = optimizer(name), jax.make_mesh((8,), ("x",))

    def sharded(params, state, t, offset):
        def grad_fn(params):
            return mean_gradient(offset[0])(params, t), offset

        return co.batch_step(tx, grad_fn, params, state, has_aux=True)

    def plain(params, state, t):
        return co.batch_step(tx, lambda p: gradient(p, t), params, state)

    expected = loop(jax.jit(plain), start(), tx.init(start()))[0]
    with jax.set_mesh(mesh):
        specs = {"in_specs": (P(), P(), P(), P("x")), "out_specs": (P(), P(), P("x"))}
        step, offsets = jax.jit(jax.shard_map(sharded, **specs)), jax.device_put(OFFSETS, P("x"))
        params, _ = loop(lambda *args: step(*args, offsets)[:2], start(), tx.init(start()))
    assert_close(params, expected, 2e-3)


@every_method
def test_shard_map_refuses_sharded_params(name):
    tx, mesh = optimizer(name), jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def step(params):
        return tx.update(params, tx.init(params), params)[0]

    with pytest.raises(ValueError, match="per shard"):
        jax.eval_shape(step, jnp.ones(16))


@every_method
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_fully_sharded(name, axis_type):
    tx, expected = optimizer(name), plain_outcome(name)
    with jax.set_mesh(jax.make_mesh((8,), ("x",), axis_types=(axis_type,))):
        params = jax.device_put(start(), SPECS)
        state = tx.init(params)
        step = jax.jit(step_function(tx)).lower(params, state, np.int32(0)).compile()
        params, after = loop(step, params, state)
        answer = jax.jit(co.eval_params)(after, params)

    assert_close((params, answer), expected, 2e-3)
    for first, last in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True):
        assert last.sharding.is_equivalent_to(first.sharding, first.ndim)
        if last.shape == params["w"].shape:
            assert last.sharding.is_equivalent_to(params["w"].sharding, 2)
        if last.ndim == 3 and last.shape[1] > 1:  # A stack of matrices, or of columns.
            assert last.addressable_data(0).size == last.size // 8
    if name not in IN_A_BASIS:  # A product of matrices must cross their shards.
        text = step.as_text()
        assert not re.search(r"all-gather|all-to-all", text)
        reduced = re.findall(r"\[([\d,]+)\]", "".join(re.findall(r"= (.*) all-reduce", text)))
        assert all(math.prod(map(int, shape.split(","))) <= 8 for shape in reduced)


@pytest.mark.parametrize("name", ["averaged", "centroid_newton", "anytime_vr"])
def test_small_sharded_leaves_share_their_exchanges(name):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (AxisType.Auto,) * 2)
    tx = optimizer(name)

    def exchanges(leaves):
        params = jax.device_put([jnp.ones((64, 64))] * leaves, NamedSharding(mesh, P("x", "y")))
        text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
        assert not re.search(r"all-gather|all-to-all", text)
        return text.count(" all-reduce(")

    assert 0 < exchanges(4) == exchanges(1)


def test_two_hosts_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.conformance.one_host", address, tmp_path]
    hosts = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [host.wait(timeout=400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for name in METHODS:
        halves = [np.load(tmp_path / f"{name}-{rank}.npy") for rank in range(2)]
        assert_close(
            np.concatenate(halves, axis=1), np.stack([x["w"] for x in plain_outcome(name)]), 2e-3
        )
