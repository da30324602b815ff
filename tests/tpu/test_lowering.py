"""What `serve` would run, as far as JAX takes it without libtpu: traced at full size, and lowered
to StableHLO and Mosaic. Only the compiler can say whether it then compiles and fits."""

import re

import pytest

from slipstream_engine import programs
from tests.tpu.lowering import model_for_a_tpu
from tests.tpu.test_compiler import FULL_SIZE, job_for


@pytest.mark.slow
@pytest.mark.parametrize(("name", "hardware", "options"), FULL_SIZE, ids=str)
def test_the_largest_programs_lower_at_full_size(name, hardware, options, monkeypatch):
    job = job_for(name, hardware, options)
    size, limits = job.layout.tensor_parallel_size, job.layout.memory.limits
    model = model_for_a_tpu(job, monkeypatch)

    forward = programs.lower_forward(model, limits, limits.max_step_tokens).as_text()
    assert f"mhlo.num_partitions = {size} " in forward and "tpu_custom_call" in forward
    groups = re.findall(r"stablehlo.all_reduce.*replica_groups = .*?tensor<(\w+)xi64>", forward)
    assert set(groups) == {f"1x{size}"}  # Each sum is over all the chips.
    for lower in (programs.lower_sample, programs.lower_steer):
        assert not re.search(r"\.sort|top_k", lower(model, limits, limits.max_step_rows).as_text())
