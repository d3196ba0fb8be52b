import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ctagd_optax as co
from tests.conformance.methods import loop, step_function
from tests.driving import assert_close

TX = co.eigentune(0.01)
SHAPES = {"up": (16, 32), "down": (32, 16), "scanned": (8, 16, 16), "bias": (16,), "scale": (16,)}
PLANS = {
    "data parallel": dict.fromkeys(SHAPES, P()),
    "FSDP": {
        "up": P("data"),
        "down": P("data"),
        "scanned": P(None, "data"),
        "bias": P("data"),
        "scale": P(),
    },
    "tensor parallel": {
        "up": P("data", "model"),
        "down": P("model", "data"),
        "scanned": P(None, None, "model"),
        "bias": P("model"),
        "scale": P(),
    },
}
START = {
    name: jax.random.normal(jax.random.key(i), x) for i, (name, x) in enumerate(SHAPES.items())
}


def trained(params):
    def gradient(params, t):
        return jax.tree.map(lambda x: x + jnp.sin(3 * x + t), params)

    return loop(jax.jit(step_function(TX, gradient)), params, TX.init(params), range(3))


@pytest.fixture(scope="module")
def alone():
    return trained(START)[0]


def on_one_device(tree):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


def assert_sharded_alike(first, last):
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(last), strict=True):
        assert other.sharding.is_equivalent_to(one.sharding, one.ndim)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("plan", PLANS)
def test_params_come_back_sharded_as_they_went_in(plan, axis_type, alone):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)
    params = {
        name: jax.device_put(START[name], NamedSharding(mesh, x)) for name, x in PLANS[plan].items()
    }
    after, state = trained(params)
    assert_sharded_alike(params, after)
    assert_close(after, alone, 1e-3)
    owners = {"data parallel": 1, "FSDP": 2, "tensor parallel": 4}[plan]
    basis = state[0].factors["float32_R16_C16"].rows.basis
    assert basis.addressable_data(0).shape == (8 // owners, 16, 16)


def test_leaves_on_two_explicit_meshes(alone):
    meshes = [jax.make_mesh((8,), (name,), (AxisType.Explicit,)) for name in ("data", "expert")]
    shardings = [NamedSharding(mesh, P(*mesh.axis_names)) for mesh in meshes]
    params = {
        name: jax.device_put(x, shardings[name in ("scanned", "up")]) for name, x in START.items()
    }
    after = trained(params)[0]
    assert_sharded_alike(params, after)
    assert_close(after, alone, 1e-3)


@pytest.mark.parametrize("logical", [False, True])
def test_linens_annotations_shard_the_state(logical):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    annotated = nn.with_logical_partitioning if logical else nn.with_partitioning
    kernel_init = annotated(nn.initializers.normal(), ("in" if logical else "x", None))
    model = nn.Dense(256, use_bias=False, kernel_init=kernel_init)

    def init():
        params = model.init(jax.random.key(0), jnp.ones(256))
        return params, TX.init(params)

    with jax.set_mesh(mesh):
        specs = nn.get_partition_spec(jax.eval_shape(init))
        shardings = nn.logical_to_mesh_sharding(specs, mesh, [("in", "x")]) if logical else specs
        params, state = jax.jit(init, out_shardings=shardings)()
        after = jax.eval_shape(TX.update, params, state, params)[1]
    assert on_one_device(state) < 4 * on_one_device(params)
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_nnxs_annotations_shard_the_state():
    def make():
        kernel_init = nnx.with_partitioning(nnx.initializers.normal(), ("x", None))
        model = nnx.Linear(256, 256, use_bias=False, kernel_init=kernel_init, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Auto,))):
        abstract = nnx.state(nnx.eval_shape(make)[1])
        specs = jax.tree.leaves(nnx.get_partition_spec(abstract))
        placed = [
            jax.device_put(jnp.zeros(x.shape, x.dtype), spec)
            for x, spec in zip(jax.tree.leaves(abstract), specs, strict=True)
        ]
        model, optimizer = make()
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(
            model, optimizer
        )
    for state in (placed, nnx.state(optimizer)):
        assert on_one_device(state) < 4 * on_one_device(nnx.state(model))
