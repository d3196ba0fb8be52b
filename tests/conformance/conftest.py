import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiling(monkeypatch):
    """The problems here are tiny, so machine code need not be optimized, in child processes too."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
