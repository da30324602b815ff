import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine import devices, programs
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.memory import plan_memory
from slipstream_engine.model import Model
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions

GIB = 2**30
LLAMA_8B = {
    "vocab_size": 128_256,
    "width": 4096,
    "mlp_width": 14_336,
    "layers": 32,
    "heads": 32,
    "kv_heads": 8,
    "head_size": 128,
    "max_positions": 131_072,
}


@pytest.fixture
def model(tiny_folder):
    def make(quantization="none", kernels="reference", **shape):
        dtype = np.dtype(jnp.bfloat16)
        return Model(
            config=dataclasses.replace(read_config(tiny_folder), **shape),
            mesh=devices.open_mesh("cpu", 1),
            kernels=select_kernels("cpu", dtype, kernels, None),
            dtype=dtype,
            quantization=quantization,
        )

    return make


def test_the_plan_counts_what_the_executor_really_holds(tiny_executor):
    executor = tiny_executor(tensor_parallel_size=4)

    def held(arrays):
        return sum(s.data.nbytes for x in jax.tree.leaves(arrays) for s in x.addressable_shards)

    assert executor.info.weight_bytes == held(executor._weights)
    assert executor.info.cache_bytes == held(executor._cache)


def test_a_model_that_fits_only_in_int8_is_refused_with_that_remedy(model):
    with pytest.raises(SetupError, match=r"15\.0 GiB.*it would fit with --quantization int8$"):
        plan_memory(model(**LLAMA_8B), EngineOptions(), 14 * GIB)
    plan = plan_memory(model("int8", **LLAMA_8B), EngineOptions(), 14 * GIB)
    assert plan.weight_bytes == pytest.approx(8.03e9, rel=0.005)
    assert plan.weight_bytes + plan.cache_bytes + plan.scratch_bytes < 14 * GIB
    with pytest.raises(SetupError, match="no setting makes this model fit"):
        plan_memory(model(**LLAMA_8B), EngineOptions(), 4 * GIB)


def test_a_context_that_does_not_fit_shrinks_unless_it_was_asked_for(model, caplog):
    options = EngineOptions(kv_cache_memory_bytes=GIB)
    limits = plan_memory(model(**LLAMA_8B), options, 64 * GIB).limits
    assert limits.max_model_len == GIB // (2 * 32 * 8 * 128 * 2) == 8192
    assert "limited to 8192 tokens" in caplog.text
    with pytest.raises(SetupError, match="--max-model-len 8192 fits"):
        plan_memory(model(**LLAMA_8B), dataclasses.replace(options, max_model_len=9000), 64 * GIB)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 257}, "more than the model's 256 positions"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "at least --max-num-seqs 9"),
        ({"kv_cache_memory_bytes": 10}, "one page"),
        ({"block_size": 24}, "multiple of 16"),
    ],
)
def test_settings_that_cannot_work_are_named(model, options, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        plan_memory(model(kernels="auto"), EngineOptions(**options), GIB)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_scratch_is_within_the_plan_and_the_cache_is_never_copied(model, kernels):
    tiny = model("int8", kernels)
    plan = plan_memory(tiny, EngineOptions(), GIB)

    def memory(lower, size, **changes):
        limits = dataclasses.replace(plan.limits, **changes)
        return lower(tiny, limits, size).compile().memory_analysis()

    small = memory(programs.lower_forward, 512)
    large = memory(programs.lower_forward, 512, page_count=100 * plan.limits.page_count)
    assert large.temp_size_in_bytes == small.temp_size_in_bytes <= plan.scratch_bytes
    assert small.alias_size_in_bytes == plan.cache_bytes
    assert memory(programs.lower_sample, 64).temp_size_in_bytes <= plan.scratch_bytes
