import collections

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization

import ctagd_optax as co
from ctagd_optax.eigenbasis import chunks
from tests.driving import assert_close, run


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@pytest.mark.parametrize(
    ("shapes", "copies"),
    [
        ([(768, 768)] * 4 + [(768, 3072), (3072, 768), (768,)], 2.8),
        ([(64, 64)] * 4 + [(64, 256), (256, 64)], 3),
        ([(128_000, 4096)], 1.7),
        ([(4096, 8), (8, 4096)], 3),
        ([(20_000, 20_000)], 1.8),
    ],
)
def test_the_state_is_bounded(shapes, copies):
    params = [shaped(shape) for shape in shapes]
    state = jax.eval_shape(co.eigentune(0.1).init, params)
    assert size(state) <= copies * size(params)


def noisy(params, t, _):
    return jax.tree.map(lambda x: x + jnp.sin(1e3 * x + t), params)


def test_every_kind_of_leaf_trains():
    shapes = [(), (0, 3), (5,), (3, 3, 2, 4), (4, 2, 2), (1100, 4), (2, 70)]
    start = [1 + jax.random.uniform(jax.random.key(0), shape) for shape in shapes]
    params, state, _ = run(co.eigentune(0.03), noisy, start, 200)
    assert max(abs(leaf).mean() for leaf in params if leaf.size) < 0.3
    assert [leaf.shape for leaf in co.curvature(state, params)] == shapes


@pytest.mark.parametrize("named", [1, {"w": 1}, lambda params: dict.fromkeys(params, 1)])
def test_named_layers_train_like_separate_ones(named):
    def gradient(params, t, _):
        return jax.tree.map(lambda x: x + jnp.sin(t * jnp.arange(12.0) ** 2).reshape(3, 4), params)

    layers = jax.random.normal(jax.random.key(0), (5, 3, 4))
    together = run(co.eigentune(0.01, stacked_axes=named), gradient, {"w": layers}, 50)
    apart = run(co.eigentune(0.01), gradient, list(layers), 50)
    assert_close(together.params["w"], jnp.stack(apart.params))
    estimates = (co.curvature(each.state, each.params) for each in (together, apart))
    assert_close(next(estimates)["w"], jnp.stack(next(estimates)), 1e-3)


def test_stacked_axes_that_do_not_fit_are_named():
    params = {"w": jnp.ones((5, 3, 4))}
    with pytest.raises(ValueError, match="prefix of `params`"):
        co.eigentune(0.1, stacked_axes={"v": 1}).init(params)
    with pytest.raises(ValueError, match="keep the `stacked_axes`"):
        co.eigentune(0.1).update(params, co.eigentune(0.1, stacked_axes=1).init(params), params)


def test_weight_decay_and_its_mask_are_adamws():
    params, options = {"a": jnp.ones((2, 3)), "b": jnp.ones(2)}, {"mask": {"a": True, "b": False}}
    ours, adamw = (
        run(make(lambda t: 0.1 / (t + 1), weight_decay=0.5, **options), zeros, params, 5).params
        for make in (co.eigentune, optax.adamw)
    )
    assert_close(ours, adamw, 1e-6)


def zeros(params, *_):
    return optax.tree.zeros_like(params)


def test_a_stack_that_is_worked_on_in_chunks_trains_as_a_whole_one(monkeypatch):
    layers = jax.random.normal(jax.random.key(0), (8, 6, 5))

    def trained():
        jax.clear_caches()
        return run(
            co.eigentune(0.01, stacked_axes=1), lambda w, t, _: w + jnp.sin(t * layers), layers, 50
        ).params

    whole = trained()
    monkeypatch.setattr(chunks, "SMALLEST", 60)
    assert_close(trained(), whole, 1e-4)


def test_a_state_restored_by_name_into_reordered_fields_is_right():
    old, new = collections.namedtuple("Old", "up down"), collections.namedtuple("New", "down up")
    tx, params = co.eigentune(0.01), old(*jax.random.normal(jax.random.key(0), (2, 4, 4)))
    params, state, _ = run(tx, noisy, params, 20)
    reordered = new(**params._asdict())
    restored = serialization.from_bytes(tx.init(reordered), serialization.to_bytes(state))
    found = tx.update(reordered, restored, reordered)[0]
    assert_close(found._asdict(), tx.update(params, state, params)[0]._asdict(), 1e-6)
