"""Each deploy has a new folder, and must still find the programs that the last one compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import slipstream_engine

ROOT = Path(__file__).parents[2]
SCRIPT = """
import jax, numpy, pytest
from jax._src import cache_key, compiler
from slipstream_engine.platform import compile_cache
from slipstream_engine.runtime import programs
from tests.tpu.lowering import model_for_a_tpu
from tests.tpu.test_compiler import job_for

jax.config.update("jax_platforms", "cpu")
compile_cache.configure(enabled=False)
job = job_for("gemma-2b", "v5e-1", {})
model = model_for_a_tpu(job, pytest.MonkeyPatch())
lowered = programs.lower_forward(model, job.layout.memory.limits, 16)
assert "tpu_custom_call" in lowered.as_text()
device, options = jax.devices()[0], compiler.get_compile_options(1, 1)
print(programs.__file__)
print(cache_key.get(lowered.compiler_ir(), numpy.array([device]), options, device.client))
"""


@pytest.mark.slow
def test_the_key_of_a_program_with_the_kernel_does_not_depend_on_the_folder(tmp_path):
    def key(folder):
        shutil.copytree(slipstream_engine.__path__[0], folder / "slipstream_engine")
        paths = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=paths, text=True)
        source, found = printed.splitlines()
        assert source.startswith(str(folder))
        return found

    assert key(tmp_path / "old") == key(tmp_path / "new")
