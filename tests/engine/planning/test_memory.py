import dataclasses
import re

import jax
import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.platform import devices
from slipstream_engine.runtime import programs
from slipstream_engine.weights.model import make_model
from tests.support import scoring, xla_flags
from tests.support.folders import copy_of

GIB = 2**30


def planned(name, free_bytes, **settings):
    options, mesh = EngineOptions(**settings), devices.mesh_of(jax.devices()[:1])
    model = make_model(read_config(find_model(str(name)).config), mesh, "cpu", options)
    return model, plan_memory(model, options, free_bytes)


def test_the_plan_counts_what_the_executor_really_holds(tiny_folder):
    executor = scoring.load(tiny_folder, max_num_seqs=4, tensor_parallel_size=4)

    def held(arrays):
        return sum(s.data.nbytes for x in jax.tree.leaves(arrays) for s in x.addressable_shards)

    assert executor.info.weight_bytes == held(executor.weights)
    assert executor.info.cache_bytes == held(executor._cache)


def test_a_context_that_does_not_fit_shrinks_unless_it_was_asked_for():
    _, plan = planned("llama-3.1-8b", 64 * GIB, kv_cache_memory_bytes=GIB)
    assert plan.limits.max_model_len == GIB // (2 * 32 * 8 * 128 * 2) == 8192
    assert "limited to 8192 tokens" in plan.notice
    with pytest.raises(SetupError, match="9000 tokens needs a cache of") as refusal:
        planned("llama-3.1-8b", 64 * GIB, kv_cache_memory_bytes=GIB, max_model_len=9000)
    assert refusal.value.context == 8192


DUAL_CHUNKS = {"chunk_size": 64, "local_size": 16, "original_max_position_embeddings": 64}
SLIDING = {"layer_types": ["sliding_attention"] * 2}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"dual_chunk_attention_config": DUAL_CHUNKS}),
        ("llama2", {"attention_chunk_size": 48}),
        ("llama2", {"sliding_window": 48}),
        ("qwen3", {"sliding_window": 48} | SLIDING),  # And use_sliding_window is false.
    ],
)
def test_the_context_ends_where_attention_that_the_family_lacks_would_begin(
    tmp_path, name, changes
):
    folder, key = copy_of(name, tmp_path, **changes), next(iter(changes))
    _, plan = planned(folder, GIB)
    assert plan.limits.max_model_len == 48 and key in plan.notice
    assert planned(folder, GIB, max_model_len=48)[1].notice is None
    with pytest.raises(SetupError, match=f"--max-model-len 49 .* {key}"):
        planned(folder, GIB, max_model_len=49)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 257}, "more than the model's 256 positions"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "at least --max-num-seqs 9"),
        ({"kv_cache_memory_bytes": 10}, "one page"),
        ({"block_size": 24}, "multiple of 16"),
    ],
)
def test_settings_that_cannot_work_are_named(tiny_folder, options, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        planned(tiny_folder, GIB, **options)


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
def test_scratch_is_within_the_plan_and_the_cache_is_never_copied(tiny_folder, kernels, cache):
    options = {"quantization": "int8", "cpu_kernels": kernels, "kv_cache_dtype": cache}
    tiny, plan = planned(tiny_folder, GIB, **options)

    # XLA has laid out the memory before LLVM runs, so only LLVM's optimization is left out.
    as_served = xla_flags.default_options() | {"xla_backend_optimization_level": 0}

    def memory(lower, size, **changes):
        limits = dataclasses.replace(plan.limits, **changes)
        return lower(tiny, limits, size).compile(as_served).memory_analysis()

    small = memory(programs.lower_forward, 512)
    large = memory(programs.lower_forward, 512, page_count=100 * plan.limits.page_count)
    assert large.temp_size_in_bytes == small.temp_size_in_bytes <= plan.scratch_bytes
    assert small.alias_size_in_bytes == plan.cache_bytes
    assert memory(programs.lower_sample, 64).temp_size_in_bytes <= plan.scratch_bytes
    processors = memory(programs.lower_sample_with_processors, 64, max_sequences=50_000)
    assert processors.temp_size_in_bytes < min(
        plan.scratch_bytes, processors.alias_size_in_bytes / 10
    )
    copy = programs.lower_copy(tiny, plan.limits).compile(as_served).memory_analysis()
    assert copy.temp_size_in_bytes < copy.alias_size_in_bytes / 10


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_scratch_of_experts_is_within_the_plan_and_no_layer_adds_to_it(tmp_path, kernels):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 384, "num_experts_per_tok": 8}
    folder = copy_of("qwen3-moe", tmp_path, decoder_sparse_step=1, **sizes)
    model, plan = planned(folder, GIB, dtype="bfloat16", cpu_kernels=kernels)
    as_served = xla_flags.default_options() | {"xla_backend_optimization_level": 0}
    compiled = programs.lower_forward(model, plan.limits, 512).compile(as_served)
    # The C++ kernels hold each pair's inputs and results outside XLA's memory.
    own = 4 * 512 * 8 * (256 + 384) * (kernels == "auto")
    used = compiled.memory_analysis().temp_size_in_bytes + own
    assert plan.scratch_bytes / 3 < used <= plan.scratch_bytes
