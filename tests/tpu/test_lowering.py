"""What `serve` would run, as far as JAX takes it without libtpu: traced at full size, and lowered
to StableHLO and Mosaic. Only the compiler can say whether it then compiles and fits."""

import re
from types import SimpleNamespace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from slipstream_engine import programs
from slipstream_engine.devices import AXIS
from slipstream_engine.model import Model, make_model
from slipstream_engine.planning.hardware import CHIPS
from tests.tpu.test_compiler import FULL_SIZE, job_for


@pytest.fixture(autouse=True)
def lower_for_a_tpu(monkeypatch):
    jit = jax.jit

    def jit_for_a_tpu(function, **options):
        def lower(*types):
            return jit(function, **options).trace(*types).lower(lowering_platforms=("tpu",))

        return SimpleNamespace(lower=lower)

    theirs = SimpleNamespace(**vars(jax) | {"jit": jit_for_a_tpu})
    monkeypatch.setattr(programs, "jax", theirs)
    monkeypatch.setattr(Model, "first_device", SimpleNamespace(platform="tpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "hardware", "options"), FULL_SIZE, ids=str)
def test_the_largest_programs_lower_at_full_size(name, hardware, options):
    job = job_for(name, hardware, options)
    size, limits = job.layout.tensor_parallel_size, job.layout.memory.limits
    chip = AbstractDevice(CHIPS[job.hardware.generation].device_kind, 1, "tpu")
    mesh = AbstractMesh((size,), (AXIS,), abstract_device=chip)
    model = make_model(job.config, mesh, "tpu", job.options)

    forward = programs.lower_forward(model, limits, limits.max_step_tokens).as_text()
    assert f"mhlo.num_partitions = {size} " in forward and "tpu_custom_call" in forward
    groups = re.findall(r"stablehlo.all_reduce.*replica_groups = .*?tensor<(\w+)xi64>", forward)
    assert set(groups) == {f"1x{size}"}  # Each sum is over all the chips.
    for lower in (programs.lower_sample, programs.lower_steer):
        assert not re.search(r"\.sort|top_k", lower(model, limits, limits.max_step_rows).as_text())
