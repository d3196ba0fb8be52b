import gc
import os

import jax
import pytest

# Nearly all of the suite's time is compiling, which XLA's older CPU emitters do four times as
# fast. From jax 0.12 on they are gone, and the option is ignored.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
    "--xla_cpu_parallel_codegen_split_count=1",
)
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX adds work to every collection.

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most problems are tiny, so machine code need not be optimized, in child processes too."""
    is_tiny = request.node.get_closest_marker("long_run") is None
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(is_tiny)))
    jax.config.update("jax_disable_most_optimizations", is_tiny)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each holds many memory maps, and a process that runs out of them crashes."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def no_stored_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("CTAGD_RUNS", str(tmp_path))


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def pytest_addoption(parser):
    parser.addoption(
        "--core", action="store_true", help="of the conformance cases, one method of each family"
    )


def pytest_collection_modifyitems(config, items):
    def is_core(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return parameters.get("name", "ctagd") in ("ctagd", "anytime_vr", "eigentune")

    if config.getoption("--core"):
        items[:] = filter(is_core, items)
