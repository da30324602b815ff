import dataclasses

import pytest

from slipstream_bench.measures.steps.roofline import Roofline, peaks_of
from slipstream_bench.results.records import StepShape
from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.mock_executor import MockExecutor
from slipstream_engine.planning.hardware import find_hardware


@pytest.mark.parametrize(
    ("recipe", "width", "peak"), [("none", 2, 197e12), ("int8", 1, 197e12), ("w8a8", 1, 393e12)]
)
def test_gemma_2b_on_v5e_by_plain_arithmetic(recipe, width, peak):
    engine = EngineSpec("", "gemma-2b", {"quantization": recipe})
    memory = engine.layout_on(find_hardware("v5e-1")).memory
    sizes = {"weight_bytes": memory.weight_bytes, "cache_bytes": memory.cache_bytes}
    info = dataclasses.replace(
        MockExecutor.info, device="TPU v5 lite", quantization=recipe, **sizes
    )
    roofline = Roofline(engine.config, info, memory.limits, peaks_of(info))
    in_layers, head, token_bytes = 1.982e9, 256_000 * 2048, 18 * 2 * 256 * 2

    decode = roofline.step(StepShape(64, 1, 1023), [1.0])
    read = (in_layers + head) * width + 64 * 1024 * token_bytes
    assert decode.memory_ms == pytest.approx(1000 * read / 819e9, rel=0.005)

    prefill = roofline.step(StepShape(1, 512, 0), [1.0])
    attention = 18 * 8 * 256 * 4 * 512 * 513 / 2
    seconds = 2 * (512 * in_layers + head) / peak + attention / 197e12
    assert prefill.compute_ms == pytest.approx(1000 * seconds, rel=0.005)


def test_only_the_chosen_experts_of_mixtral_count():
    engine = EngineSpec("", "mixtral-8x7b", {})
    layout, info, _ = engine.planned_on(find_hardware("v5e-8"))
    roofline = Roofline(engine.config, info, layout.memory.limits, peaks_of(info))
    # Its makers count 46.7 billion parameters, and 12.9 billion for a token, with the embedding.
    every, active = (count - 32_000 * 4096 for count in (46.7e9, 12.9e9))

    one, chunk = (roofline.step(StepShape(1, tokens, 0), [1.0]) for tokens in (1, 256))
    assert one.memory_ms == pytest.approx(1000 * 2 * active / 8 / 819e9, rel=0.005)
    assert chunk.memory_ms == pytest.approx(1000 * 2 * every / 8 / 819e9, rel=0.005)
    assert chunk.compute_ms == pytest.approx(1000 * 2 * 256 * active / 8 / 197e12, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "weights", "cache"),
    [
        # Its full layers have 2 KV heads of 512, and the others 8 of 256. Four chips repeat the 2.
        ("gemma-4-26b-a4b", 2 * 3.82e9, 4 * (5 * 4 * 512 * 32_768 + 25 * 8 * 256 * 1024)),
        # Each state is read and written.
        ("qwen3.5-9b", 2 * 7.94e9, 4 * 8 * 4 * 256 * 32_768 + 8 * 24 * (32 * 128**2 + 3 * 8192)),
        # A token reads 2.39 billion weights of experts, and 1.22 billion others.
        ("gpt-oss-20b", 2.39e9 * 4.25 / 8 + 2 * 1.22e9, 4 * 8 * 64 * 12 * (32_768 + 128)),
    ],
)
def test_each_kind_of_layer_moves_its_own_cache(model, weights, cache):
    engine = EngineSpec("", model, {"tensor_parallel_size": 4})
    layout, info, _ = engine.planned_on(find_hardware("v5e-4"))
    roofline = Roofline(engine.config, info, layout.memory.limits, peaks_of(info))
    decode = roofline.step(StepShape(1, 1, 32_767), [1.0])
    assert decode.memory_ms == pytest.approx(1000 * (weights + cache) / 4 / 819e9, rel=0.005)
