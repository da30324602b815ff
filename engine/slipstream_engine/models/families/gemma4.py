"""Gemma 4."""

import dataclasses
from typing import Annotated, Literal

import msgspec

from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import (
    FULL,
    SLIDING,
    Json,
    Keys,
    Size,
    build_config,
    read_keys,
)
from slipstream_engine.models.families.common import attention_biases, with_experts
from slipstream_engine.models.tensor_names import GEMMA4, GEMMA4_EXPERTS, GEMMA4_PER_LAYER

_Count = Annotated[int, msgspec.Meta(ge=0)]
_ROPE = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class _Keys(msgspec.Struct):
    hidden_activation: str = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal["vision"] | None = None  # It applies only within images.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, _Heads] | None = None  # The newer spelling of those two.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: _Count | None = 256
    vocab_size_per_layer_input: Size = 262_144
    enable_moe_block: bool = False
    top_k_experts: Size | None = None


def gemma4_text(content: Json) -> ModelConfig:
    own = msgspec.convert(content, _Keys, str_keys=True)
    keys = read_keys(
        content,
        **dict.fromkeys(_Keys.__struct_fields__),
        vocab_size=262_144,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        sliding_window=512,
        rope_parameters=_ROPE,
    )
    if keys.attn_logit_softcapping or keys.query_pre_attn_scalar:
        raise ValueError("Gemma 4 has no attn_logit_softcapping or query_pre_attn_scalar")
    keys.hidden_act, layers = own.hidden_activation, range(keys.num_hidden_layers)
    kinds = keys.layer_types or [SLIDING if (layer + 1) % 6 else FULL for layer in layers]
    kinds = keys.layer_types = [*kinds[:-1], FULL]  # transformers overrules the config here too.
    per_layer_width = own.hidden_size_per_layer_input or 0
    if per_layer_width and own.vocab_size_per_layer_input != keys.vocab_size:
        raise ValueError("vocab_size_per_layer_input must equal vocab_size")
    names = GEMMA4 | attention_biases(keys) | (GEMMA4_PER_LAYER if per_layer_width else {})
    config = build_config(keys, names, lambda _: True, scaling=1, heads=_heads(keys, own))

    sharing = layers[max(0, len(layers) - own.num_kv_shared_layers) :]
    sources = {kind: layer for layer, kind in enumerate(kinds) if layer not in sharing}
    attention = []
    for layer, (kind, each) in enumerate(zip(kinds, config.softmax_attention, strict=True)):
        if layer not in sharing:
            each = dataclasses.replace(each, keys_are_values=own.attention_k_eq_v and kind == FULL)
        elif kind in sources and each == config.attention[sources[kind]]:
            each = dataclasses.replace(each, kv_source=sources[kind])
        else:
            raise ValueError(f"num_kv_shared_layers leaves layer {layer} no cache of its kind")
        attention.append(each)
    config = dataclasses.replace(
        config,
        attention=tuple(attention),
        double_mlp_layers=tuple(sharing) if own.use_double_wide_mlp else (),
        per_layer_width=per_layer_width,
        normed_values=True,
        embedding_scale=config.width**0.5,
        logit_cap=keys.final_logit_softcapping,
    )
    if not own.enable_moe_block:
        return config
    if not (keys.num_experts and own.top_k_experts and content.get("moe_intermediate_size")):
        raise ValueError(
            "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
        )
    keys.num_experts_per_tok = own.top_k_experts
    return with_experts(config, keys, GEMMA4_EXPERTS, width=keys.moe_intermediate_size, shared=True)


def gemma4_unified_text(content: Json) -> ModelConfig:
    """The same decoder with other defaults, and never with experts or per-layer embeddings."""
    usual = {"max_position_embeddings": 262_144, "sliding_window": 1024}
    never = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4_text(usual | content | never)


def _heads(keys: Keys, own: _Keys) -> dict[int, tuple[int | None, int | None]]:
    """The KV heads and the head size of the layers that have their own."""
    if own.per_layer_config is not None:
        if stray := own.per_layer_config.keys() - range(keys.num_hidden_layers):
            raise ValueError(
                f"per_layer_config names layer {min(stray)}, of {keys.num_hidden_layers}"
            )
        return {at: (x.num_key_value_heads, x.head_dim) for at, x in own.per_layer_config.items()}
    kv_heads = own.num_global_key_value_heads if own.attention_k_eq_v else None
    full = (layer for layer, kind in enumerate(keys.layer_types or ()) if kind == FULL)
    return dict.fromkeys(full, (kv_heads, own.global_head_dim))
