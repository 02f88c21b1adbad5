import os

import jax
import numpy as np
import pytest
from hypothesis import settings

# The test workers inherit this. Each has one core, which spinning BLAS threads would fight over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the suite's time is compilation, of code that then runs once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """The workers compile much of the same code. A size limit makes JAX lock the cache."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_compilation_cache_max_size", 1 << 30)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.5)


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def limits_of_a_cpu(monkeypatch):
    """On any device, so that the sizes that pass them are small."""
    monkeypatch.setattr("jaxkint.sums.budget.PAIRS_PER_SECOND", {"cpu": 2e9, "accelerator": 2e9})


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield
