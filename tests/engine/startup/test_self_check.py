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
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights.model import make_model
from tests.support.folders import copy_of

ATTEND = CpuKernels.attend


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
    assert 0 < check(**settings) < (0.15 if "kv_cache_dtype" in settings else 0.1)
