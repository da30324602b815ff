"""What the self-check notices at a real model's limits, with faults planted in the C++ kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from slipstream_engine.errors import KernelFault
from slipstream_engine.kernels.cpu.ops import CpuKernels
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.platform import devices
from slipstream_engine.startup.expert_check import check_experts
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights.model import make_model
from tests.reference import FAMILIES
from tests.support.folders import copy_of

ATTEND, GROUPED = CpuKernels.attend, CpuKernels.grouped_linear


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    changes = {"max_position_embeddings": 2048, "sliding_window": 1000}
    config = read_config(copy_of("mistral", tmp_path_factory.mktemp("check"), **changes))

    def run(**settings):
        options = EngineOptions(**{"block_size": 128, "max_num_seqs": 256} | settings)
        model = make_model(config, devices.mesh_of(jax.devices()[:1]), "cpu", options)
        return check_attention(model, plan_memory(model, options, 2**32).limits)

    return run


def zeros_where(is_wrong):
    def attend(self, qkv, rotation, pages, spans, scoring, sinks=None):
        mixed, pages = ATTEND(self, qkv, rotation, pages, spans, scoring, sinks)
        span = jnp.sum(jnp.arange(len(qkv))[:, None] >= spans.starts[1:-1], axis=1)
        is_decode = jnp.diff(spans.starts)[span] == 1
        return jnp.where((is_decode & is_wrong(spans, len(qkv)))[:, None], 0, mixed), pages

    return attend


def one_key_too_many(self, qkv, rotation, pages, spans, scoring, sinks=None):
    wider = dataclasses.replace(scoring, window=scoring.window + 1)
    return ATTEND(self, qkv, rotation, pages, spans, wider, sinks)


FAULTS = {
    "a long decode in a full step": zeros_where(
        lambda spans, bucket: (spans.positions > 1500) & (spans.live > 100)
    ),
    "a page's first decode in one bucket": zeros_where(
        lambda spans, bucket: (spans.positions == 128) & (bucket == 32)
    ),
    "a window that is one key too wide": one_key_too_many,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_rare_fault_is_found(check, monkeypatch, fault):
    monkeypatch.setattr(CpuKernels, "attend", FAULTS[fault])
    with pytest.raises(KernelFault, match="disagrees"):
        check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "int8"},
        {"max_model_len": 1, "max_num_seqs": 1, "max_num_batched_tokens": 1},
        {"max_model_len": 129, "max_num_seqs": 3, "max_num_batched_tokens": 6},
    ],
    ids=str,
)
def test_a_sound_kernel_passes_at_any_limits(check, settings):
    # With an int8 cache, VNNI rounds the queries and the weights to bytes too.
    assert 0 < check(**settings) < (0.2 if "kv_cache_dtype" in settings else 0.1)


def small_model(name):
    options = EngineOptions(block_size=16, max_num_seqs=8, max_num_batched_tokens=8)
    mesh = devices.mesh_of(jax.devices()[:1])
    model = make_model(read_config(FAMILIES / name), mesh, "cpu", options)
    return model, plan_memory(model, options, 2**32).limits


def without_sinks(self, qkv, rotation, pages, spans, scoring, sinks=None):
    return ATTEND(self, qkv, rotation, pages, spans, scoring)


def wrong_without_a_window(self, qkv, rotation, pages, spans, scoring, sinks=None):
    mixed, pages = ATTEND(self, qkv, rotation, pages, spans, scoring, sinks)
    return mixed if scoring.window else -mixed, pages


def touches_the_first_page(self, qkv, rotation, pages, spans, scoring, sinks=None):
    mixed, pages = ATTEND(self, qkv, rotation, pages, spans, scoring, sinks)
    first = pages.entries[spans.page_table[0, 0]].ravel()[0]
    return jnp.where(first.view(jnp.bfloat16) == first.view(jnp.bfloat16), mixed, jnp.nan), pages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gpt-oss", without_sinks),
        ("gemma4", wrong_without_a_window),
        ("mistral", touches_the_first_page),
    ],
)
def test_each_kind_of_layer_is_checked(monkeypatch, name, fault):
    assert check_attention(*small_model(name)) < 0.1
    monkeypatch.setattr(CpuKernels, "attend", fault)
    with pytest.raises(KernelFault, match="disagrees"):
        check_attention(*small_model(name))


@pytest.mark.slow
def test_one_token_that_gets_a_wrong_expert_is_found(monkeypatch):
    def swapped(self, x, matrix, choices, *others, **options):
        if "weights" in options:
            choices = choices.at[200].set(choices[200, ::-1])
        return GROUPED(self, x, matrix, choices, *others, **options)

    check_experts(model := small_model("gpt-oss")[0])
    monkeypatch.setattr(CpuKernels, "grouped_linear", swapped)
    with pytest.raises(KernelFault, match="experts disagree with NumPy's by up to"):
        check_experts(model)
