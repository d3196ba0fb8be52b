import os

import jax
import pytest

# Nearly all of the suite's time is compiling, which XLA's older CPU emitters do twice as fast.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def pytest_addoption(parser):
    parser.addoption(
        "--core", action="store_true", help="of the conformance cases, only two methods"
    )


def pytest_collection_modifyitems(config, items):
    def is_core(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return parameters.get("name", "ctagd") in ("ctagd", "anytime_vr")

    if config.getoption("--core"):
        items[:] = filter(is_core, items)
