"""The programs that write new weights on a TPU, as far as JAX takes them without libtpu."""

import re

import jax.numpy as jnp
import pytest

from slipstream_engine.in_process.on_device import lower_write
from slipstream_engine.in_process.places import places_of
from tests.tpu.lowering import model_for_a_tpu, operations
from tests.tpu.test_compiler import job_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "quantization", "roles"),
    [
        ("llama-3.1-8b", "none", ["embedding", "layers/1/key", "layers/1/mlp_norm"]),
        ("llama-3.1-8b", "int8", ["head", "layers/1/key", "layers/1/down"]),
        ("llama-3.1-8b", "w8a8", ["layers/1/up"]),
        ("llama-3.1-8b", "int4", ["layers/1/query", "layers/1/down"]),
        ("qwen3-30b-a3b", "int8", ["layers/1/experts/77/expert_up"]),
        ("gpt-oss-20b", "int8", ["layers/1/experts/5/expert_down"]),
    ],
)
def test_a_weight_is_written_in_place_with_no_collective(name, quantization, roles, monkeypatch):
    job = job_for(name, "v5e-8", {"quantization": quantization, "tensor_parallel_size": 8})
    model = model_for_a_tpu(job, monkeypatch)
    places = places_of(model)
    for place in map(places.get, roles):
        types = (model.replicated(place.part.shape, jnp.bfloat16), None, None)
        lowered = lower_write(model, place, "none", types)
        names = [each.name for each in operations(lowered)]
        assert "stablehlo.dynamic_update_slice" in names
        assert not [x for x in names if re.search(r"\.(all_|collective|custom_call)", x)]
        assert re.search("buffer_donor|aliasing_output", lowered.as_text())
