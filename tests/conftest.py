import os

import jax
import numpy as np
import pytest
from hypothesis import settings

# The test workers inherit this. Each has one core, which spinning BLAS threads would fight over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def double():
    with jax.enable_x64(True):
        yield
