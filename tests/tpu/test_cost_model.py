"""The cost model against the programs as they are lowered for a TPU, so that it cannot drift."""

import json
import math
from collections import Counter

import pytest

from slipstream_engine.contract import Sampling
from slipstream_engine.kernels.reference_blocking import expert_tiling
from slipstream_engine.models.folder import presets
from slipstream_engine.planning import cost_model
from slipstream_engine.planning.priced_layouts import cost_model_of
from slipstream_engine.runtime import programs
from tests.tpu.lowering import model_for_a_tpu, operations, size_of
from tests.tpu.test_compiler import job_for

TOKENS, ROWS = 300, 70  # Neither fills its bucket.
ROTATION = [128, 128]


def case(preset, hardware, size, *, slow=True, **options):
    options |= {"tensor_parallel_size": size, "max_model_len": 2048}
    return pytest.param(preset, hardware, options, marks=[pytest.mark.slow] * slow)


CASES = [
    case("llama-3-8b", "v5e-4", 2, quantization="int8", kv_cache_dtype="int8", slow=False),
    case("gemma-2b", "v5e-8", 8),  # Its one KV head is repeated.
    case("gemma-3-1b", "v5e-1", 1, quantization="w8a8"),
    case("llama-2-7b", "v5e-8", 8, quantization="w8a8"),  # Shards cut the rotation's blocks.
    case("llama-2-13b", "v6e-4", 4, quantization="int4"),
    case("llama-3.1-70b", "v5e-16", 16),
    case("qwen2.5-7b", "v5e-4", 4, dtype="float32"),
    case("phi-3-mini", "v5e-1", 1),  # Its heads are padded in the cache.
]


def named(found, name):
    return [each for each in found if each.name == name]


def matmul_operations(found):
    """Each result is a sum over all of the left operand but its rows."""
    dots = named(found, "stablehlo.dot_general")
    return sum(
        2 * math.prod(x.result.type.shape) * math.prod(x.operands[0].type.shape[1:])
        for x in dots
        if x.operands[1].type.shape != ROTATION
    )


def arguments_of_a_chip(found):
    (sharded,) = named(found, "sdy.manual_computation") or [found[0].parent]
    return list(sharded.regions[0].blocks[0].arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "hardware", "options"), CASES, ids=str)
def test_it_prices_what_the_programs_hold(tmp_path, monkeypatch, preset, hardware, options):
    config = json.loads(presets()[preset].read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = job_for(tmp_path / "config.json", hardware, options)
    limits = job.layout.memory.limits
    costs = cost_model_of(job.config, job.options, job.hardware.generation, job.layout)
    model, work = model_for_a_tpu(job, monkeypatch), costs.work
    started = programs.start_up_programs(model, limits)
    tokens, rows = (
        min(x.size for x in started if x.kind == kind and x.size >= count)
        for kind, count in (("forward", TOKENS), ("sample", ROWS))
    )
    lowered = (
        programs.lower_forward(model, limits, tokens),
        programs.lower_sample(model, limits, rows),
    )
    forward, sample = map(operations, lowered)

    # Operations.
    weights = sum(count * x.outputs * x.inputs for x, count in work.matmuls.items())
    assert matmul_operations(forward) == 2 * tokens * weights
    assert matmul_operations(sample) == 2 * rows * work.head.outputs * work.head.inputs
    dots = named(forward, "stablehlo.dot_general")
    rotates = any(x.operands[1].type.shape == ROTATION for x in dots)
    assert rotates == ("w8a8's price" in costs.unsupported_prices)
    calls = named(forward, "stablehlo.custom_call")
    kernels = [x for x in calls if x.attributes["call_target_name"].value == "tpu_custom_call"]
    assert len(kernels) == sum(kind.layers for kind in work.attention) == 3

    # Bytes. Norms and rotations are arguments too, and have no price.
    arguments = arguments_of_a_chip(forward)
    cache = sum(size_of(x) for x in arguments if x.type.rank == 5)
    pages = limits.pools.window_pages or limits.page_count
    assert cache == 3 * pages * work.attention[0].page_bytes
    priced = sum(count * x.weight_bytes for x, count in work.matmuls.items())
    head = work.head.weight_bytes  # The embedding is as large, and `forward` reads only its rows.
    assert sum(map(size_of, arguments)) - cache - head == pytest.approx(priced, rel=0.02)
    hidden = 4 * limits.max_step_rows * work.width
    assert sum(map(size_of, arguments_of_a_chip(sample))) - hidden == pytest.approx(head, rel=0.02)

    # Collectives, at 5 microseconds and 80% of a link.
    sums = [size_of(x.result) for x in named(forward, "stablehlo.all_reduce")]
    link, chips = {"v5e": 45e9, "v6e": 90e9}[job.hardware.generation], work.chips
    seconds = sum(5e-6 + 2 * (chips - 1) / chips * x / (0.8 * link) for x in sums if chips > 1)
    assert costs.forward(TOKENS)[cost_model.ALL_REDUCES] == pytest.approx(seconds)
    others = ("all_gather", "all_to_all", "collective_permute", "reduce_scatter")
    assert not any(each.name.endswith(others) for each in forward + sample)

    # Padding is paid for.
    assert costs.forward(TOKENS)[cost_model.MATMULS] == costs.forward(tokens)[cost_model.MATMULS]
    assert costs.sample(Sampling(), ROWS) == costs.sample(Sampling(), rows)


@pytest.mark.parametrize(
    ("preset", "hardware", "options"),
    [case("mixtral-8x7b", "v5e-8", 8), case("qwen3-30b-a3b", "v5e-4", 4, quantization="int8")],
    ids=str,
)
def test_it_prices_the_tiles_and_experts_that_the_programs_hold(
    tmp_path, monkeypatch, preset, hardware, options
):
    config = json.loads(presets()[preset].read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = job_for(tmp_path / "config.json", hardware, options)
    work = cost_model_of(job.config, job.options, "v5e", job.layout).work
    model, limits = model_for_a_tpu(job, monkeypatch), job.layout.memory.limits
    lowered = programs.lower_forward(model, limits, 2048)
    forward = operations(lowered)
    share, grouped = work.experts.share, work.experts.gate_up | work.experts.down

    # The text holds each loop's matmul once.
    dense = sum(2048 * count * x.outputs * x.inputs for x, count in work.matmuls.items())
    tile, _ = expert_tiling(2048, share.per_token, share.per_chip, job.options.quantization)
    tiled = sum(tile * count * x.outputs * x.inputs for x, count in grouped.items())
    assert matmul_operations(forward) == 2 * (dense + tiled)
    held = sum(size_of(x) for x in arguments_of_a_chip(forward) if x.type.rank == 3)
    priced = share.per_chip * sum(count * x.weight_bytes for x, count in grouped.items())
    assert held == pytest.approx(priced, rel=0.01)
    assert len(named(forward, "stablehlo.all_reduce")) == sum(work.all_reduces.values())


@pytest.mark.parametrize(
    ("preset", "changes", "attention", "recurrent"),
    [
        ("gemma-4-e4b", {"num_hidden_layers": 8, "num_kv_shared_layers": 2}, 8, 0),
        ("gemma-4-26b-a4b", {"num_hidden_layers": 3}, 3, 0),
        ("qwen3.5-35b-a3b", {"num_hidden_layers": 4}, 1, 3),
    ],
)
@pytest.mark.slow
def test_it_prices_the_kernels_matrices_and_sums_of_mixed_layers(
    tmp_path, monkeypatch, preset, changes, attention, recurrent
):
    config = json.loads(presets()[preset].read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = job_for(tmp_path / "config.json", "v5e-4", {"tensor_parallel_size": 4})
    work = cost_model_of(job.config, job.options, "v5e", job.layout).work
    lowered = programs.lower_forward(
        model_for_a_tpu(job, monkeypatch), job.layout.memory.limits, 64
    )
    forward = operations(lowered)

    calls = named(forward, "stablehlo.custom_call")
    kernels = [x for x in calls if x.attributes["call_target_name"].value == "tpu_custom_call"]
    pages = [x for call in kernels for x in call.results if x.type.rank == 5]
    assert (len(pages), len(kernels)) == (attention, attention + recurrent)
    assert (work.delta_net.layers if work.delta_net else 0) == recurrent
    priced = Counter()
    for kind in work.attention:
        priced[kind.page_bytes] += kind.layers
    assert priced == Counter(size_of(x) // x.type.shape[0] for x in pages)

    sums = Counter(size_of(x.result) // (2 * 64) for x in named(forward, "stablehlo.all_reduce"))
    assert sums == work.all_reduces
    # The other products are of one expert's tile, or within a chunk of Gated DeltaNet.
    operands = [x.operands[1].type.shape for x in named(forward, "stablehlo.dot_general")]
    expected = Counter({(x.outputs, x.inputs): count for x, count in work.matmuls.items()})
    for each in work.experts[1:] if work.experts else ():
        expected.update({(x.outputs, x.inputs): count for x, count in each.items()})
    assert Counter(tuple(x) for x in operands if len(x) == 2 and x != [64, 64]) == expected
