"""Qwen2, Qwen3 and Qwen3.5."""

import dataclasses

import msgspec

from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import (
    FULL,
    LINEAR,
    Json,
    Keys,
    Size,
    build_config,
    read_keys,
)
from slipstream_engine.models.families.common import attention_biases, with_experts
from slipstream_engine.models.tensor_names import (
    HEAD_NORMS,
    LLAMA,
    QWEN3_5,
    QWEN3_5_EXPERTS,
    QWEN3_5_SHARED_EXPERT,
    QWEN3_EXPERTS,
    biases,
)

_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}


def qwen2(content: Json) -> ModelConfig:
    return _qwen(read_keys(content, **_QWEN), biases("query", "key", "value"))


def qwen3(content: Json) -> ModelConfig:
    keys = read_keys(content, **_QWEN, head_dim=128)
    return _qwen(keys, HEAD_NORMS | attention_biases(keys))


def qwen3_moe(content: Json) -> ModelConfig:
    keys = read_keys(content, **_QWEN | {"num_key_value_heads": 4}, num_experts_per_tok=8)
    slides = (lambda layer: True) if keys.use_sliding_window else None
    config = build_config(keys, LLAMA | HEAD_NORMS | attention_biases(keys), slides)
    sparse = range(keys.decoder_sparse_step - 1, config.layers, keys.decoder_sparse_step)
    has_none = 0 in (keys.num_experts, keys.num_local_experts)
    return with_experts(
        config,
        keys,
        QWEN3_EXPERTS,
        usual_count=128,
        width=keys.moe_intermediate_size,
        renormalize=keys.norm_topk_prob,
        layers=() if has_none else (x for x in sparse if x not in keys.mlp_only_layers),
    )


def _qwen(keys: Keys, extras: dict[str, str]) -> ModelConfig:
    def slides(layer: int) -> bool:
        return layer >= keys.max_window_layers

    return build_config(keys, LLAMA | extras, slides if keys.use_sliding_window else None)


class _Qwen35Keys(msgspec.Struct):
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    full_attention_interval: Size = 4
    attn_output_gate: bool = True


_QWEN3_5 = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25}


def qwen3_5_text(content: Json) -> ModelConfig:
    return _qwen3_5(content, read_keys(content, **_QWEN3_5, num_key_value_heads=4), QWEN3_5)


def qwen3_5_moe_text(content: Json) -> ModelConfig:
    shared_width = content.get("shared_expert_intermediate_size", 512)
    keys = read_keys(
        content | {"intermediate_size": shared_width},
        **_QWEN3_5,
        num_key_value_heads=2,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=None,
    )
    if keys.mlp_only_layers or keys.decoder_sparse_step != 1:
        raise ValueError("mlp_only_layers and decoder_sparse_step are not supported for Qwen3.5")
    config = _qwen3_5(content, keys, QWEN3_5 | QWEN3_5_SHARED_EXPERT)
    width = keys.moe_intermediate_size
    return with_experts(config, keys, QWEN3_5_EXPERTS, usual_count=256, width=width, shared=True)


def _qwen3_5(content: Json, keys: Keys, names: dict[str, str]) -> ModelConfig:
    own = msgspec.convert(content, _Qwen35Keys)
    if not own.attn_output_gate or keys.attention_bias or keys.hidden_act != "silu":
        raise ValueError("Qwen3.5 needs attn_output_gate, no attention_bias, and hidden_act silu")
    if own.linear_num_value_heads % own.linear_num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    # M-RoPE has three positions for each token, which are all the same in text.
    keys.rope_parameters, keys.rope_scaling = (
        rope and {key: value for key, value in rope.items() if not key.startswith("mrope_")}
        for rope in (keys.rope_parameters, keys.rope_scaling)
    )
    keys.layer_types = keys.layer_types or [
        LINEAR if (layer + 1) % own.full_attention_interval else FULL
        for layer in range(keys.num_hidden_layers)
    ]
    delta_net = DeltaNet(
        key_heads=own.linear_num_key_heads,
        value_heads=own.linear_num_value_heads,
        key_size=own.linear_key_head_dim,
        value_size=own.linear_value_head_dim,
        taps=own.linear_conv_kernel_dim,
    )
    config = build_config(keys, names, delta_net=delta_net)
    interleaved = {"query": config.first_attention.head_size}
    return dataclasses.replace(config, norm_gain_offset=1.0, interleaved=interleaved)
