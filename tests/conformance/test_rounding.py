"""At default precision a TPU multiplies in bfloat16, and a GPU in TF32."""

import jax.numpy as jnp
import pytest

from tests.conformance.methods import METHODS, optimizer, outcome, plain_outcome
from tests.driving import assert_close, rounded_products


@pytest.mark.parametrize("bits", [7, 10], ids=["bfloat16", "TF32"])
def test_every_method_gives_the_same_result_when_default_products_are_rounded(bits):
    expected, nearly_one = {name: plain_outcome(name) for name in METHODS}, jnp.eye(2) + 2**-12
    with rounded_products(bits):
        assert (nearly_one @ jnp.eye(2))[0, 0] == 1
        assert_close({name: outcome(optimizer(name)) for name in METHODS}, expected, 1e-6)
