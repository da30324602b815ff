"""What planning expects of experts, against drawn routings and plain arithmetic."""

import numpy as np
import pytest

from slipstream_engine.kernels.reference_blocking import expert_tiling
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning import cost_model
from slipstream_engine.planning.expert_load import ExpertShare, busiest_tiles, share_read
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.planning.layout import layout_of_size
from slipstream_engine.planning.priced_layouts import cost_model_of
from slipstream_engine.planning.speculation import speculation_of
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.weights.model import abstract_model
from slipstream_server.orchestrator.speculation.acceptance import Offer, draft_lengths

BANDWIDTH = 0.85 * 819e9
NGRAM = SpeculativeConfig(method="ngram")


def drawn_loads(total, per_token, tokens, draws=400):
    """How many tokens choose each expert, [draws, total]."""
    order = np.random.default_rng(0).random((draws, tokens, total)).argsort(axis=2)
    return (order < per_token).sum(axis=1)


def costs_of(preset, chips, **settings):
    config, options = read_config(presets()[preset]), EngineOptions(**settings)
    layout = layout_of_size(config, options, find_hardware("v5e-8").machine, chips)
    return cost_model_of(config, options, "v5e", layout)


@pytest.mark.parametrize(
    ("total", "per_token", "per_chip", "tokens", "tile"),
    [
        (128, 8, 16, 1, 16),
        (128, 8, 16, 12, 16),
        (32, 8, 8, 60, 16),
        (8, 2, 8, 3, 16),
        (8, 2, 8, 500, 128),
        (8, 2, 1, 1, 16),
        (4, 4, 2, 40, 16),
    ],
)
def test_the_expected_experts_and_tiles(total, per_token, per_chip, tokens, tile):
    loads = drawn_loads(total, per_token, tokens)
    tiles = np.ceil(loads / tile).reshape(len(loads), -1, per_chip).sum(axis=2)  # [draws, chips]
    expected = busiest_tiles(ExpertShare(total, per_token, per_chip), tokens, tile)
    assert expected == pytest.approx(tiles.max(axis=1).mean(), rel=0.05)
    assert share_read(total, per_token, tokens) == pytest.approx((loads > 0).mean(), rel=0.02)


@pytest.mark.parametrize("rows", [1, 16, 129, 300, 2048])
@pytest.mark.parametrize(("k", "experts"), [(2, 8), (8, 16), (8, 4), (8, 128)])
def test_no_routing_needs_more_tiles_than_there_is_room_for(rows, k, experts):
    tile, most_tiles = expert_tiling(rows, k, experts, "none")
    # The worst routing buys the cheapest tiles first: an expert's first costs one choice.
    prices = sorted([1, *[tile] * ((rows - 1) // tile)] * experts)
    assert (np.cumsum(prices) <= rows * min(k, experts)).sum() <= most_tiles


def test_a_step_pays_for_the_experts_that_its_live_tokens_choose():
    costs, expert = costs_of("mixtral-8x7b", 8), 3 * 4096 * 14336 * 2 / 8
    for tokens, read in [(1, 2), (2, 3.5), (64, 8)]:  # The first two share a bucket.
        seconds = costs.forward(tokens)[cost_model.EXPERTS]
        assert seconds == pytest.approx(32 * read * expert / BANDWIDTH)
    assert {"the experts' price", "uniform routing"} == costs.unsupported_prices.keys()


def test_chips_beyond_the_kv_heads_neither_read_nor_hold_less_cache():
    two, four, eight = (costs_of("qwen3-30b-a3b", x, quantization="int8") for x in (2, 4, 8))
    assert two.work.copy_bytes == 2 * four.work.copy_bytes == 2 * eight.work.copy_bytes
    decode = [x.attention([(8191, 1)], 1)[cost_model.ATTENTION] for x in (four, eight)]
    assert decode[0] == decode[1] >= 48 * 8192 * 2 * 128 * 2 / (0.6 * 819e9) * 0.999


@pytest.mark.parametrize(("preset", "chips"), [("mixtral-8x7b", 4), ("qwen3-30b-a3b", 8)])
def test_a_draft_is_taken_only_where_the_cost_model_shows_a_gain(preset, chips):
    settings = {"quantization": "int8", "speculative_config": NGRAM}
    costs = costs_of(preset, chips, **settings)
    options = EngineOptions(**settings)
    model = abstract_model(read_config(presets()[preset]), chips, "tpu", options)
    speculation, lengths = speculation_of(model, options), []
    for chance in np.linspace(0.1, 1, 10):
        lengths += draft_lengths([Offer(8, chance, chance)], 1, 8, speculation)
        tokens = sum(chance**depth for depth in range(1 + lengths[-1]))
        plain, drafting = (cost_model.total([costs.forward(x)]) for x in (1, 1 + lengths[-1]))
        assert drafting / tokens <= plain
    assert lengths[0] == 0 and lengths[-1] == 8


def test_on_a_cpu_no_draft_is_priced_below_the_bytes_that_it_reads():
    options = EngineOptions(speculative_config=NGRAM, cpu_kernels="reference")
    model = abstract_model(read_config(presets()["mixtral-8x7b"]), 1, "cpu", options)
    costs = speculation_of(model, options)

    def weights_read(tokens):
        experts = (drawn_loads(8, 2, tokens) > 0).sum(axis=1).mean()
        return 32 * (4096 * (6144 + 4096) + experts * 3 * 4096 * 14336) + 32000 * 4096

    for drafted in (1, 2, 4, 8):
        priced = 1 + costs.wait_cost + drafted / costs.doubling_tokens
        assert 1 <= priced / (weights_read(1 + drafted) / weights_read(1)) < 1.7
