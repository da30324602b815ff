"""What `serve` would run, as far as JAX takes it without libtpu: traced at full size, and lowered
to StableHLO and Mosaic. Only the compiler can say whether it then compiles and fits."""

import math
import re

import jax
import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import device_bytes
from tests.reference import QUANTIZED
from tests.support.folders import copy_of
from tests.tpu.lowering import model_for_a_tpu, operations
from tests.tpu.test_compiler import FULL_SIZE, job_for

pytestmark = pytest.mark.slow
MOSAIC, SLICE = "tpu_custom_call", "stablehlo.dynamic_slice"
HLO_TYPES = {"int8": "i8", "uint16": "ui16", "bfloat16": "bf16", "float32": "f32"}


def smallest_and_largest(model, limits):
    return programs.smallest_and_largest(programs.start_up_programs(model, limits))


def largest_intermediate(text, model, limits):
    """In bytes. A weight may be widened, which the compiler does inside its matmul. The cache and
    the counts are updated in place, and may appear only in their own types."""

    def shapes(array):
        return array.shape, array.sharding.shard_shape(array.shape)

    cache = model.cache_types(limits)
    state = jax.tree.leaves((cache, programs.counts_type(model, limits)))
    held = {(shape, HLO_TYPES[x.dtype.name]) for x in state for shape in shapes(x)}
    weights = {shape for x in jax.tree.leaves(model.weight_types()) for shape in shapes(x)}
    arrays = {
        (tuple(map(int, sizes.split("x"))), kind + bits): int(bits)
        for sizes, kind, bits in set(re.findall(r"tensor<([\dx]+)x([a-z]+)(\d+)>", text))
    }
    return max(
        math.prod(shape) * bits // 8
        for (shape, dtype), bits in arrays.items()
        if (shape, dtype) not in held and shape not in weights
    )


@pytest.mark.parametrize(("name", "hardware", "options"), FULL_SIZE, ids=str)
def test_the_pallas_kernel_lowers_at_full_size(name, hardware, options, monkeypatch):
    job = job_for(name, hardware, options)
    size, limits = job.layout.tensor_parallel_size, job.layout.memory.limits
    model = model_for_a_tpu(job, monkeypatch)
    for program in smallest_and_largest(model, limits):
        if program.kind == "forward":  # The other kinds hold no kernel.
            text = programs.lower_program(model, limits, program).as_text()
            assert f"mhlo.num_partitions = {size} " in text and MOSAIC in text
            groups = re.findall(r"all_reduce.*replica_groups = .*?tensor<(\w+)xi64>", text)
            # Each sum is over all the chips, and one chip has nothing to sum.
            assert set(groups) == ({f"1x{size}"} if size > 1 else set())


@pytest.mark.parametrize(("name", "hardware", "options"), FULL_SIZE, ids=str)
def test_every_kind_of_program_lowers_without_mosaic_and_within_the_plan(
    name, hardware, options, monkeypatch
):
    job = job_for(name, hardware, options | {"tpu_kernels": "xla"})
    plan, model = job.layout.memory, model_for_a_tpu(job, monkeypatch)
    wanted = smallest_and_largest(model, plan.limits)
    assert len(wanted) == 8
    for program in wanted:
        text = programs.lower_program(model, plan.limits, program).as_text()
        assert MOSAIC not in text and not re.search(r"\.sort|top_k", text)
        assert largest_intermediate(text, model, plan.limits) <= plan.scratch_bytes, program


def test_processed_logprobs_lower_within_a_plan_that_counts_their_alternatives(monkeypatch):
    options = {"tensor_parallel_size": 4, "tpu_kernels": "xla"}
    options |= {"logprobs_mode": "processed_logprobs"}
    usual = job_for("llama-3-8b", "v5e-4", options).layout.memory
    job = job_for("llama-3-8b", "v5e-4", options | {"max_logprobs": 10**6})
    plan, model = job.layout.memory, model_for_a_tpu(job, monkeypatch)
    rows, vocab = plan.limits.max_step_rows, plan.limits.vocab_size
    # Each of two steps in flight has an id and a logprob for every token but the usual twenty.
    assert plan.output_bytes - usual.output_bytes >= 2 * rows * (vocab - 20) * 8
    assert plan.cache_bytes < usual.cache_bytes
    for lower in (programs.lower_sample, programs.lower_sample_with_processors):
        text = lower(model, plan.limits, rows).as_text()
        assert f"tensor<{rows}x{vocab}xi32>" in text and not re.search(r"\.sort|top_k", text)
        assert largest_intermediate(text, model, plan.limits) <= plan.scratch_bytes


def test_every_setting_of_the_kernel_lowers(monkeypatch):
    tuning = {"tpu_kv_pages_per_block": 16, "tpu_queries_per_block": 32, "tpu_unroll": True}
    options = tuning | {"tpu_bounds_checks": False, "quantization": "int8"}
    options["speculative_config"] = SpeculativeConfig(method="ngram")
    job = job_for("llama-3-8b", "v5e-1", options)
    model = model_for_a_tpu(job, monkeypatch)
    text = programs.lower_forward(model, job.layout.memory.limits, 256).as_text()
    assert "disable_bounds_checks" in text and "disable_semaphore_checks" in text


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("gemma-2-9b", "pallas"),
        ("gemma-2-9b", "xla"),
        ("gemma-4-26b-a4b", "pallas"),
        ("gpt-oss-20b", "pallas"),
        ("gpt-oss-20b", "xla"),
    ],
)
def test_the_self_check_lowers(monkeypatch, name, kernels):
    def lower_all(lowerings, description, kind):
        texts.extend(lower().as_text() for lower in lowerings)
        raise SetupError("there is no compiler")

    job = job_for(name, "v5e-4", {"kv_cache_dtype": "int8", "tpu_kernels": kernels})
    model, texts = model_for_a_tpu(job, monkeypatch), []
    monkeypatch.setattr(compilation, "compile_all", lower_all)
    with pytest.raises(SetupError, match="no compiler"):
        check_attention(model, job.layout.memory.limits)
    # With a window and without: dense attention, and then four buckets.
    assert [MOSAIC in text for text in texts] == [False, *[kernels == "pallas"] * 4] * 2


@pytest.mark.parametrize("quantization", ["none", "int8", "w8a8", "int4"])
@pytest.mark.parametrize(("width", "held"), [(512, 12), (96, 3)], ids=["split", "whole"])
def test_experts_lower_to_loops_that_read_one_expert(
    tmp_path, monkeypatch, quantization, width, held
):
    sizes = {"moe_intermediate_size": width, "hidden_size": 160, "num_hidden_layers": 2}
    options = {"quantization": quantization, "tensor_parallel_size": 4}
    job = job_for(copy_of("qwen3-moe", tmp_path, **sizes), "v5e-4", options)
    model, limits = model_for_a_tpu(job, monkeypatch), job.layout.memory.limits
    layer = model.weight_types().layers[1].experts
    assert layer.expert_down.experts == held
    stacks = [
        [held, *matrix.values.shape[1:]] for matrix in (layer.expert_gate_up, layer.expert_down)
    ]
    for tokens in (16, 2048):
        lowered = programs.lower_forward(model, limits, tokens)
        found = operations(lowered)
        assert not any(each.name.endswith(("sort", "scatter", "top_k")) for each in found)
        users = [
            each
            for each in found
            if any(getattr(x.type, "shape", None) in stacks for x in each.operands)
            and not each.name.endswith(("call", "while", "return", "manual_computation"))
        ]
        assert [(x.name, x.result.type.shape[0]) for x in users] == [(SLICE, 1)] * 2
        # A bucket of one tile is not gathered for the first matmul.
        loops = [each for each in found if each.name == "stablehlo.while"]
        assert ["gather" in str(loop) for loop in loops] == [tokens > 16, True]


def test_mxfp4_stays_in_four_bits_and_is_decoded_without_a_table(monkeypatch):
    job = job_for(QUANTIZED / "mxfp4", "v5e-1", {})
    model, limits = model_for_a_tpu(job, monkeypatch), job.layout.memory.limits
    lowered = programs.lower_forward(model, limits, 16)
    found = operations(lowered)
    down = model.weight_types().layers[0].experts.expert_down
    assert 8 * device_bytes(down) == 4.25 * down.experts * down.outputs * down.inputs
    # These have the shape of one expert's matrix. Only work on each element fuses with a matmul.
    makers = {x.name for x in found if x.results and x.results[0].type.shape == [3, 32, 32]}
    assert "stablehlo.multiply" in makers and not any("gather" in name for name in makers)


@pytest.mark.parametrize(("slots", "rank"), [(8, 16), (20, 24)])
def test_adapters_are_read_a_block_at_a_time_and_add_no_collective(monkeypatch, slots, rank):
    options = {"quantization": "int8", "tensor_parallel_size": 8, "enable_lora": True}
    job = job_for("llama-3.1-8b", "v5e-8", options | {"max_loras": slots, "max_lora_rank": rank})
    model, limits = model_for_a_tpu(job, monkeypatch), job.layout.memory.limits
    (stack,) = adapters.slot_types(model, limits.lora)
    factors = [list(x.sharding.shard_shape(x.shape)) for lora in stack for x in (lora.a, lora.b)]
    assert all(shape[1] % 16 == shape[2] % 128 == 0 for shape in factors)  # They fill whole tiles.

    def users(found):
        return [
            each
            for each in found
            if any(getattr(x.type, "shape", None) in factors for x in each.operands)
            and not each.name.endswith(("call", "while", "return", "manual_computation"))
        ]

    lowered = programs.lower_forward(model, limits, limits.max_step_tokens)
    found = operations(lowered)
    collectives = [x.name for x in found if re.search(r"\.(all_|collective|reduce_sc)", x.name)]
    assert collectives == ["stablehlo.all_reduce"] * (2 * 32 + 1)
    reads = [(x.name, x.result.type.shape[0], x.parent.name) for x in users(found)]
    assert reads == [(SLICE, 128 // factors[1][1], "stablehlo.while")] * 8 * 32

    assert programs.start_up_programs(model, limits)[-1] == ("load_adapter", 0)
    lowered = programs.lower_load_adapter(model, limits, 0)
    assert [x.name for x in users(operations(lowered))] == ["stablehlo.dynamic_update_slice"] * 8
    assert len(re.findall(r"buffer_donor|aliasing_output", lowered.as_text())) == 12
