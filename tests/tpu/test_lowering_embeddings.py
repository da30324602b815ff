"""An embedding model's programs, traced at full size and lowered for a TPU."""

import json

import pytest

from slipstream_engine.models.folder import presets
from slipstream_engine.runtime import programs
from tests.support.embedders import POOLING, embedder
from tests.tpu.lowering import model_for_a_tpu
from tests.tpu.test_compiler import job_for
from tests.tpu.test_lowering import MOSAIC, largest_intermediate, smallest_and_largest


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "chips"), [("lasttoken", 4), ("max", 8), ("weightedmean", 4)])
def test_qwen3_embedding_8b_lowers_within_the_plan(tmp_path, monkeypatch, mode, chips):
    config = presets()["qwen3-8b"].read_text()
    width = json.loads(config)["hidden_size"]
    files = {
        "config.json": config,
        "tokenizer_config.json": {"model_max_length": 32_768},
        POOLING: {"pooling_mode": mode, "embedding_dimension": width},
    }
    job = job_for(embedder(tmp_path, files), "v5e-8", {"tensor_parallel_size": chips})
    plan, model = job.layout.memory, model_for_a_tpu(job, monkeypatch)
    assert model.weight_types().head is None
    for program in smallest_and_largest(model, plan.limits)[:2]:
        lowered = programs.lower_program(model, plan.limits, program)
        assert lowered.out_info[0].shape == (min(program.size, plan.limits.max_sequences), width)
        text = lowered.as_text()
        assert MOSAIC in text
        assert largest_intermediate(text, model, plan.limits) <= plan.scratch_bytes
