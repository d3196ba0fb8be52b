import jax.numpy as jnp
import numpy as np
import pytest

from ctagd_optax.common import norms, trees

SHAPES = [(), (0, 2), (3,), (3,), (2, 5), (trees.SMALL_LEAF,), (200, 100)]


def tree(seed, dtypes=("float32",)):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.normal(size=s), dtypes[i % len(dtypes)]) for i, s in enumerate(SHAPES)]


def flat(leaves):
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in leaves])


@pytest.mark.usefixtures("float64")
def test_packing_joins_small_leaves_of_one_dtype_and_keeps_entries_aligned():
    left, right = (tree(seed, ("bfloat16", "float64", "float32")) for seed in range(2))
    assert sorted(a.size for a, _ in trees.packed(left, right)) == [7, 10, 2**14, 20_000]
    expected = flat(left) @ flat(right)
    assert norms.sum_of(jnp.multiply, left, right) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e-12, 1e-11, 1.0, 1e17, 1e18, 1e30])
def test_a_norm_is_right_at_any_scale(scale):
    expected = scale * np.linalg.norm(flat(tree(0)))
    found = norms.norm([scale * leaf for leaf in tree(0)]).value
    assert found == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("place", [0, 4, 6])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_one_bad_entry_is_noticed(place, bad):
    leaves = tree(0)
    assert norms.all_finite(leaves)
    leaves[place] = leaves[place].at[(0,) * leaves[place].ndim].set(bad)
    assert not norms.all_finite(leaves)
    assert not norms.norm(leaves).is_finite


def test_sums_by_leaf_keep_the_leaves_in_order():
    left, right = tree(0) + tree(1), tree(2) + tree(3)
    found = norms.sums_by_leaf(lambda a, b: [a * b, abs(a)], left, right)
    expected = [
        [flat([a]) @ flat([b]), abs(flat([a])).sum()] for a, b in zip(left, right, strict=True)
    ]
    np.testing.assert_allclose(found.T, expected, rtol=1e-4, atol=1e-4)
