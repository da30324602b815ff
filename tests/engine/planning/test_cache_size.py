"""How the cache's memory is divided among kinds of layers."""

import dataclasses
import itertools
import random

import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.models.cache_groups import cache_layout, window_groups
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.weights.model import abstract_model, device_bytes
from tests.reference import FAMILIES

GIB = 2**30


def plan(config, shards=1, free=16 * GIB, **options):
    model = abstract_model(config, shards, "tpu", options := EngineOptions(**options))
    memory = plan_memory(model, options, free)
    assert memory.cache_bytes == device_bytes(model.cache_types(memory.limits))
    return memory


def small(name):
    return dataclasses.replace(read_config(FAMILIES / name), max_positions=100_000)


def test_gemma_3_holds_four_times_the_long_sequences_that_whole_pages_would():
    memory = plan(read_config(presets()["gemma-3-27b"]), 8, quantization="int8")
    layer_token = 2 * 2 * 128 * 2  # Keys and values, of two heads a chip, in bfloat16.
    with_every_page = memory.cache_bytes // (62 * 32_768 * layer_token)
    at_best = memory.cache_bytes // ((10 * 32_768 + 52 * 1024) * layer_token)
    assert 4 * with_every_page <= memory.limits.sequences_that_fit(32_768) <= at_best


@pytest.mark.parametrize("preset", presets())
def test_no_two_layers_share_an_array_and_a_page_table_and_little_is_padding(preset):
    config = read_config(presets()[preset])
    windows = window_groups(config, 1 << 20)
    arrays, places = cache_layout(config, windows)
    owners = [at for at, x in enumerate(config.attention) if getattr(x, "kv_source", None) is None]
    assert len({places[layer] for layer in owners}) == len(owners)
    if windows and windows.page_count is None:
        assert len(arrays) * (1 + windows.groups) <= 1.08 * len(owners)


def test_a_model_whose_window_is_its_context_has_one_group():
    config = read_config(presets()["gemma-2-2b"])
    assert plan(config).limits.windows and not plan(config, max_model_len=4096).limits.windows


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
def test_the_pools_run_out_together_at_the_typical_length(name):
    for typical in (1024, 8192):
        limits = plan(
            small(name), kv_cache_memory_bytes=GIB // 4, max_num_seqs=2048, typical_seq_len=typical
        ).limits
        needs = limits.needs(typical)
        pages, *others = (
            count / each for count, each in zip(limits.pools, needs, strict=True) if each
        )
        assert others == [pytest.approx(pages * (1 + needs.states), rel=0.02)]


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral", "qwen3.5"])
def test_any_size_is_refused_or_holds_one_longest_sequence_within_it(name):
    rng, config, planned = random.Random(0), small(name), 0
    for context, _ in itertools.product((None, 700, 30_000), range(6)):
        asked = int(10 ** rng.uniform(5, 9))
        try:
            memory = plan(config, kv_cache_memory_bytes=asked, max_model_len=context)
        except SetupError as error:
            assert "needs a cache of" in str(error) or "must be from" in str(error)
            continue
        limits, planned = memory.limits, planned + 1
        assert memory.cache_bytes <= asked and limits.sequences_that_fit(limits.max_model_len)
        assert limits.max_model_len == context or not context
    assert planned > 6
