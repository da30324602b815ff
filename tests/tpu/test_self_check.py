"""Start-up's checks, on the heads of real models as eight chips share them."""

import dataclasses

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.kernels.tpu.ops import PallasKernels
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.platform import devices
from slipstream_engine.startup.delta_net_check import check_delta_net
from slipstream_engine.startup.expert_check import check_experts
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights.model import make_model


def one_of_eight(config):
    """The interpreter is too slow for eight devices, and for contexts beyond a real window."""

    def share(layer):
        if layer == config.delta_net:
            return layer.per_shard(8)
        window = layer.window and 40
        return dataclasses.replace(layer, kv_heads=max(1, layer.kv_heads // 8), window=window)

    layers = tuple(map(share, config.attention[:6]))
    return dataclasses.replace(config, heads=config.heads // 8, attention=layers)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["gemma-4-26b-a4b", "qwen3.5-35b-a3b", "gpt-oss-20b"])
def test_a_preset_of_each_kind_passes(preset, on_chips):
    limits = {"max_model_len": 96, "max_num_seqs": 6, "max_num_batched_tokens": 16}
    options = EngineOptions(block_size=32, quantization="int8", **limits)
    config = one_of_eight(find_model(preset).model_config())
    model = make_model(config, devices.mesh_of(jax.devices()[:1]), "tpu", options)
    if not on_chips:
        kernels = PallasKernels(model.dtype, pltpu.InterpretParams())
        model = dataclasses.replace(model, kernels=kernels, compiler_options={})
    limits = plan_memory(model, options, 2**34).limits
    assert 0 < check_attention(model, limits) < 0.05
    check_delta_net(model, limits)
    check_experts(model)
