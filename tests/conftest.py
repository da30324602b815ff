import functools

import jax
import pytest
from hypothesis import settings

from slipstream_engine.executor import load_executor
from slipstream_engine.options import EngineOptions
from tests.support import tiny_model

# Before anything starts JAX.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_executor(tiny_folder):
    """Gives an executor for the tiny model. Each is built once, since compiling takes seconds."""

    @functools.cache
    def load(options):
        return load_executor(str(tiny_folder), options)

    def get(**changes):
        small = {
            "device": "cpu",
            "dtype": "float32",
            "max_num_seqs": 4,
            "max_num_batched_tokens": 8,
        }
        return load(EngineOptions(**small | changes))

    return get
