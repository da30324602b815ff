"""gpt-oss."""

import dataclasses

from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import Json, build_config, read_keys
from slipstream_engine.models.families.common import attention_biases, with_experts
from slipstream_engine.models.tensor_names import GPT_OSS, GPT_OSS_EXPERTS

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        sliding_window=128,
        attention_bias=True,
        num_experts_per_tok=4,
    )
    if not (keys.rope_scaling or keys.rope_parameters):
        keys.rope_scaling = _YARN
    config = build_config(keys, GPT_OSS | attention_biases(keys), lambda layer: layer % 2 == 0)
    config = dataclasses.replace(
        config,
        activation="swigluoai",
        swiglu=(keys.swiglu_alpha, keys.swiglu_limit),
        interleaved={"expert_gate": 1, "expert_gate_bias": 1},
    )
    return with_experts(config, keys, GPT_OSS_EXPERTS, usual_count=128, transposed=True)
