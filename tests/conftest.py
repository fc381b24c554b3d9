import os
import tempfile
from pathlib import Path

import jax
import pytest


def pytest_configure(config):
    # Many tests compare two fits bit for bit, and a GPU adds in any order unless told not to.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Most of the suite's time is compiling, so workers and subprocesses share what they compile.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jaxfm-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="session")
def data_folder():
    if "JAXFM_DATA" not in os.environ:
        pytest.skip("JAXFM_DATA does not name the folder of real data")
    return Path(os.environ["JAXFM_DATA"])
