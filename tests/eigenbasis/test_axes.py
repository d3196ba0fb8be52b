"""How the leaves of real Flax and Equinox modules are split, with no labels."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx, traverse_util

import ctagd_optax as co

KEY = jax.random.key(0)


def stacked(module, *counts):
    for count in reversed(counts):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        module = nn.vmap(module, in_axes=None, axis_size=count, **lifted)
    return module


def linen(make, *shape):
    """The letters by path, for a module inside of a model, and with the name that it gives it."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return make()(x)

    params = jax.eval_shape(Model().init, KEY, jnp.ones(shape))["params"]
    return traverse_util.flatten_dict(next(iter(co.leaf_axes(params).values())), sep="/")


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("layers", [(), (2,), (4,), (12,), (80,)])
@pytest.mark.parametrize(("heads", "features"), [(1, 64), (4, 64), (12, 768), (16, 128), (4, 128)])
def test_attention(layers, heads, features, use_bias):
    width = 64 if heads == 4 else features
    attention = stacked(nn.MultiHeadAttention, *layers)
    found = linen(lambda: attention(heads, qkv_features=features, use_bias=use_bias), 3, width)
    stack = "s" * len(layers)
    assert found.pop("out/kernel") == stack + "RRC"
    for name in ("query", "key", "value"):
        assert found.pop(f"{name}/kernel") in (stack + "RCC", stack + "RRC" * (heads == 1))
    assert set("".join(found.values())) <= {"r"}


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize(
    ("module", "layers", "arguments", "inputs", "letters"),
    [
        (nn.Dense, (), {"features": 8}, (32,), "RC"),
        (nn.Dense, (4,), {"features": 512}, (128,), "sRC"),
        (nn.Dense, (48,), {"features": 32}, (16,), "sRC"),
        (nn.Dense, (12, 8), {"features": 2048}, (512,), "ssRC"),
        (nn.Dense, (4, 4), {"features": 64, "name": "experts"}, (16,), "ssRC"),
        (nn.DenseGeneral, (), {"features": (2, 64), "name": "key"}, (512,), "RCC"),
        (nn.DenseGeneral, (12,), {"features": (2, 64), "name": "key"}, (512,), "sRCC"),
        (nn.Conv, (), {"features": 128, "kernel_size": (3, 3)}, (8, 8, 64), "RRRC"),
        (nn.Conv, (), {"features": 64, "kernel_size": (4, 4), "name": "stem"}, (8, 8, 16), "RRRC"),
        (nn.Conv, (6,), {"features": 64, "kernel_size": (3, 3)}, (8, 8, 64), "sRRRC"),
        (nn.Conv, (), {"features": 64, "kernel_size": (5,)}, (8, 32), "RRC"),
        (nn.Conv, (6,), {"features": 64, "kernel_size": (5,)}, (8, 32), "sRRC"),
        (
            nn.Conv,
            (),
            {"features": 96, "kernel_size": (7, 7), "feature_group_count": 96},
            (8, 8, 96),
            "RRRC",
        ),
        (
            nn.Conv,
            (),
            {"features": 96, "kernel_size": (4,), "feature_group_count": 96},
            (8, 96),
            "RRC",
        ),
    ],
)
def test_linen_layers(module, layers, arguments, inputs, letters, use_bias):
    found = linen(lambda: stacked(module, *layers)(**arguments, use_bias=use_bias), *inputs)
    # An axis of length 1 may be on either side.
    assert found["kernel"] in (letters, letters[:-2] + "CC" * ("feature_group_count" in arguments))


def test_stacked_norms_are_vectors():
    assert linen(stacked(nn.LayerNorm, 12), 64) == {"bias": "rr", "scale": "rr"}
    model = {"norm1": eqx.filter_vmap(lambda: eqx.nn.RMSNorm(64, use_bias=False), axis_size=12)()}
    assert co.leaf_axes(eqx.filter(model, eqx.is_array))["norm1"].weight == "rr"


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("layers", [0, 6])
@pytest.mark.parametrize(
    ("name", "module", "arguments", "letters"),
    [
        ("up", eqx.nn.Linear, (32, 192), "RC"),
        ("conv", eqx.nn.Conv1d, (32, 64, 5), "RCC"),
        ("conv", eqx.nn.Conv1d, (64, 32, 9), "RCC"),
        ("stem", eqx.nn.Conv2d, (64, 128, 3), "RCCC"),
        ("conv", eqx.nn.Conv2d, (32, 32, 3), "RCCC"),
    ],
)
def test_equinox_layers(name, module, arguments, letters, layers, use_bias):
    def make(key):
        return {name: module(*arguments, use_bias=use_bias, key=key)}

    model = eqx.filter_vmap(make)(jax.random.split(KEY, layers)) if layers else make(KEY)
    found = co.leaf_axes(eqx.filter(model, eqx.is_array))[name].weight
    assert found == "s" * bool(layers) + letters


def test_nnx_layers_with_or_without_their_variables():
    make = nnx.vmap(lambda key: nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(key)))
    params = nnx.state(nnx.eval_shape(lambda: make(jax.random.split(KEY, 4))), nnx.Param)
    for tree in (params, nnx.to_pure_dict(params)):
        assert jax.tree.leaves(co.leaf_axes(tree))[:4] == ["rrr", "sRCC", "rr", "sRRC"]


@pytest.mark.parametrize(
    ("shape", "letters"),
    [
        ((), ""),
        ((64, 1, 1), "rrr"),
        ((50_257, 768), "rC"),
        ((8, 4096), "Rc"),
        ((3, 3, 64, 128), "RRRC"),
        ((128, 64, 3, 3), "RCCC"),
        ((768, 12, 64), "RCC"),
        ((12, 64, 768), "RRC"),
        ((768, 4, 64), "RCC"),
        ((12, 768, 3072), "sRC"),
        ((6, 768, 12, 64), "sRCC"),
        ((12, 12, 64, 768), "sRRC"),
        ((12, 512, 2, 64), "sRCC"),
        ((12, 8, 512, 2048), "ssRC"),
    ],
)
def test_a_shape_with_no_name(shape, letters):
    assert co.leaf_axes(jax.ShapeDtypeStruct(shape, jnp.float32)) == letters


def test_an_equinox_tree_of_labels_is_not_called():
    params = eqx.filter(eqx.nn.Linear(4, 6, key=KEY), eqx.is_array)
    named = eqx.tree_at(lambda tree: tree.weight, co.leaf_axes(params), "rc")
    assert co.leaf_axes(params, axes=named).weight == "rc"
    assert co.leaf_axes(params, stacked_axes=jax.tree.map(lambda _: 1, params)).weight == "rr"
    assert set(co.eigentune(0.1, axes=named).init(params)[0].factors) == {
        "float32_r6_c4",
        "float32_r6_c1",
    }


@pytest.mark.parametrize("letters", ["RC", "sRx", "rRC", 1])
def test_letters_that_do_not_fit_are_named(letters):
    with pytest.raises(ValueError, match="3 axes of 'w'"):
        co.eigentune(0.1, axes=letters).init({"w": jnp.ones((5, 3, 4))})
