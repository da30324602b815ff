"""The prices of models whose layers differ, against plain arithmetic and the real scheduler."""

import statistics

import pytest

from slipstream_bench.targets.mock_executor import MockExecutor
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.contract import Sampling
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.cost_model import ATTENTION, DELTA_NET, OVERHEAD
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.planning.layout import layout_of_size
from slipstream_engine.planning.lengths import Lengths
from slipstream_engine.planning.priced_layouts import cost_model_of
from slipstream_engine.planning.steady_state import SteadyState
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.messages import Request

BANDWIDTH = 0.6 * 819e9


def priced(preset, **settings):
    config = find_model(preset).model_config()
    options = EngineOptions(quantization="int8", **settings)
    layout = layout_of_size(config, options, find_hardware("v5e-1").machine, 1)
    return cost_model_of(config, options, "v5e", layout), layout.memory.limits


def test_a_decode_reads_each_layers_own_heads_and_window():
    costs, _ = priced("gemma-4-e4b")
    # Layers that share a cache read it too. A window of 512 lies in five pages.
    read = 2 * 2 * 2 * (7 * 512 * 65_536 + 35 * 256 * 5 * 128)
    assert costs.attention([(65_535, 1)], 1)[ATTENTION] == pytest.approx(read / BANDWIDTH)


def test_a_recurrent_layer_costs_its_state_at_any_position():
    costs, _ = priced("qwen3.5-9b")
    early, late = (costs.attention([(at, 1)] * 16, 16) for at in (127, 65_535))
    moved = 16 * 24 * 2 * 4 * 32 * 128 * 128
    assert early[DELTA_NET] == late[DELTA_NET] == pytest.approx(moved / BANDWIDTH, rel=0.06)
    assert late[ATTENTION] == pytest.approx(16 * 8 * 65_536 * 2 * 4 * 256 * 2 / BANDWIDTH)
    assert late[OVERHEAD] == pytest.approx(16 * 8 * 1e-6)
    assert "Gated DeltaNet's price" in costs.unsupported_prices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "prompt"),
    [("gemma-3-4b", 3000), ("gemma-4-e4b", 400), ("qwen3.5-9b", 200), ("mistral-7b-v0.1", 6000)],
)
def test_the_steady_state_holds_as_many_sequences_as_the_scheduler(preset, prompt):
    costs, limits = priced(preset)
    executor = MockExecutor(0, 1)
    executor.limits = limits
    core, running = EngineCore(executor, prefix_caching=False), []
    lengths = [Lengths(prompt - index % 97, 50 + index * 37 % 200) for index in range(600)]
    for index, (size, output, *_) in enumerate(lengths):
        request = Request(id=index, prompt=(index,) * size, max_tokens=output, sampling=Sampling())
        core.scheduler.add(request)
    for _ in range(500):
        core.turn()
        running.append(core.stats().running)
    found = SteadyState(costs, limits, lengths, Sampling()).most_sequences
    assert found == pytest.approx(statistics.fmean(running[200:]), rel=0.1)
