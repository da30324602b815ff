"""Llama, and the families that differ little from it."""

import dataclasses

from slipstream_engine.models.config import ModelConfig, Rope
from slipstream_engine.models.config_json import Json, Keys, build_config, read_keys
from slipstream_engine.models.families.common import attention_biases, with_experts
from slipstream_engine.models.tensor_names import (
    GRANITE_EXPERTS,
    LLAMA,
    MIXTRAL_EXPERTS,
    PHI3,
    biases,
)


def _llama_names(keys: Keys) -> dict[str, str]:
    return LLAMA | attention_biases(keys) | (biases("gate", "up", "down") if keys.mlp_bias else {})


def llama(content: Json) -> ModelConfig:
    keys = read_keys(content)
    return build_config(keys, _llama_names(keys))


def smollm3(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2_000_000,
        tie_word_embeddings=True,
        no_rope_layers=None,
        no_rope_layer_interval=4,
    )
    layers, interval = range(keys.num_hidden_layers), keys.no_rope_layer_interval
    rotates = keys.no_rope_layers or [not interval or (layer + 1) % interval for layer in layers]
    if len(rotates) < len(layers):
        raise ValueError(f"no_rope_layers has {len(rotates)} entries for {len(layers)} layers")
    slides = (lambda layer: not rotates[layer]) if keys.use_sliding_window else None
    config = build_config(keys, _llama_names(keys), slides)
    no_rope = Rope(scaling="default", frequencies=(0.0,) * (config.first_attention.head_size // 2))
    attention = (
        each if rotated else dataclasses.replace(each, rope=no_rope)
        for each, rotated in zip(config.softmax_attention, rotates, strict=False)
    )
    return dataclasses.replace(config, attention=tuple(attention))


_GRANITE = dict.fromkeys(
    ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1
)


def granite(content: Json) -> ModelConfig:
    keys = read_keys(content, **_GRANITE)
    config = build_config(keys, _llama_names(keys), scaling=keys.attention_multiplier)
    residual = keys.residual_multiplier
    # The residual stream is kept divided by its multiplier, so that layers add to it as Llama's do.
    # Only norms read it, and with epsilon divided to match they give the same.
    return dataclasses.replace(
        config,
        embedding_scale=keys.embedding_multiplier / residual,
        norm_epsilon=config.norm_epsilon / residual**2,
        logit_scale=1 / keys.logits_scaling,
    )


def granitemoe(content: Json) -> ModelConfig:
    return with_experts(granite(content), read_keys(content, **_GRANITE), GRANITE_EXPERTS)


def mixtral(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=1_000_000,
    )
    return with_experts(build_config(keys, LLAMA, lambda layer: True), keys, MIXTRAL_EXPERTS)


def mistral(content: Json) -> ModelConfig:
    keys = read_keys(
        content, num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return build_config(keys, LLAMA, slides=lambda layer: True)


def phi3(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        rms_norm_eps=1e-5,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
    )
    for rope in filter(None, (keys.rope_scaling, keys.rope_parameters)):
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Phi-3's early names for it.
            rope["rope_type"] = "longrope"
    return build_config(keys, PHI3, slides=lambda layer: True)
