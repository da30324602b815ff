"""The model families. Each is a config and a map of tensor names."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import Json, Keys, build_config, read_keys
from slipstream_engine.models.folder import config_file, read_json
from slipstream_engine.models.unsupported import refuse_other_classes

log = logging.getLogger(__name__)


def read_config(model: Path) -> ModelConfig:
    """From a model's folder, or from its config.json."""
    path = config_file(model)
    content = read_json(path)
    if (family := str(content.get("model_type"))) not in FAMILIES:
        raise SetupError(
            f"{path}: model_type {family!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    try:
        refuse_other_classes(content)
        config = FAMILIES[family](content)
        rotary_dims = {2 * len(layer.rope.frequencies) for layer in config.attention}
        if family != "phi3" and rotary_dims != {config.head_size}:
            raise ValueError("partial_rotary_factor is supported only for phi3")
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"):
            if content.get(key) and not family.startswith("gemma"):
                raise ValueError(f"{key} is supported only for Gemma")
    except (msgspec.ValidationError, ValueError) as error:
        raise SetupError(f"{path}: {error}") from error
    return config


def _in_layer(kind: str, **modules: str) -> dict[str, str]:
    return {role: f"model.layers.{{layer}}.{module}.{kind}" for role, module in modules.items()}


_LLAMA = {
    "embedding": "model.embed_tokens.weight",
    **_in_layer(
        "weight",
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
_HEAD_NORMS = _in_layer("weight", query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
_GEMMA2 = _LLAMA | _in_layer(
    "weight",
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def _biases(*roles: str) -> dict[str, str]:
    return {f"{role}_bias": _LLAMA[role].removesuffix("weight") + "bias" for role in roles}


def _attention_biases(keys: Keys) -> dict[str, str]:
    return _biases("query", "key", "value", "attention_out") if keys.attention_bias else {}


def _llama(content: Json) -> ModelConfig:
    keys = read_keys(content)
    mlp_biases = _biases("gate", "up", "down") if keys.mlp_bias else {}
    return build_config(keys, _LLAMA | _attention_biases(keys) | mlp_biases)


def _mistral(content: Json) -> ModelConfig:
    keys = read_keys(
        content, num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return build_config(keys, _LLAMA, slides=lambda layer: True)


def _phi3(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        rms_norm_eps=1e-5,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
    )
    for rope in filter(None, (keys.rope_scaling, keys.rope_parameters)):
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Phi-3's early names for it.
            rope["rope_type"] = "longrope"
    qkv, gate_up = "self_attn.qkv_proj", "mlp.gate_up_proj"
    fused = _in_layer("weight", query=qkv, key=qkv, value=qkv, gate=gate_up, up=gate_up)
    return build_config(keys, _LLAMA | fused, slides=lambda layer: True)


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}


def _qwen2(content: Json) -> ModelConfig:
    return _qwen(read_keys(content, **_QWEN), _biases("query", "key", "value"))


def _qwen3(content: Json) -> ModelConfig:
    keys = read_keys(content, **_QWEN, head_dim=128)
    return _qwen(keys, _HEAD_NORMS | _attention_biases(keys))


def _qwen(keys: Keys, extras: dict[str, str]) -> ModelConfig:
    def slides(layer: int) -> bool:
        return layer >= keys.max_window_layers

    return build_config(keys, _LLAMA | extras, slides if keys.use_sliding_window else None)


_GEMMA = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_LATER_GEMMA = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def _gemma(content: Json) -> ModelConfig:
    keys = read_keys(content, **_GEMMA, num_key_value_heads=16)
    if (activation := content.get("hidden_act")) == "gelu":  # As transformers reads it.
        _note_once("The config names plain GELU; using the tanh form that Gemma was trained with.")
        activation = None
    return _any_gemma(keys, activation, _LLAMA)


def _gemma2(content: Json) -> ModelConfig:
    keys = read_keys(content, **_LATER_GEMMA, attn_logit_softcapping=50, final_logit_softcapping=30)
    return _any_gemma(keys, content.get("hidden_activation"), _GEMMA2, lambda layer: layer % 2 == 0)


def _gemma3_text(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        **_LATER_GEMMA | {"max_position_embeddings": 131_072},
        vocab_size=262_208,
        rope_theta=1_000_000,
        rope_local_base_freq=10_000,
    )
    if keys.attn_logit_softcapping:  # transformers reads it, and then does not apply it.
        raise ValueError("attn_logit_softcapping is not supported for Gemma 3")

    def slides(layer: int) -> bool:
        return (layer + 1) % keys.sliding_window_pattern != 0

    return _any_gemma(keys, content.get("hidden_activation"), _GEMMA2 | _HEAD_NORMS, slides)


def _gemma3(content: Json) -> ModelConfig:
    """The text model of a release that also sees images."""
    text = msgspec.convert(content.get("text_config", {}), Json)
    return _gemma3_text(content | text | {"model_type": "gemma3_text"})


def _any_gemma(
    keys: Keys,
    activation: object,
    names: dict[str, str],
    slides: Callable[[int], bool] | None = None,
) -> ModelConfig:
    keys.hidden_act = str(activation or "gelu_pytorch_tanh")
    config = build_config(keys, names | _attention_biases(keys), slides)
    return dataclasses.replace(
        config,
        embedding_scale=config.width**0.5,
        norm_gain_offset=1.0,
        score_scale=(config.head_size / (keys.query_pre_attn_scalar or config.head_size)) ** 0.5,
        score_cap=keys.attn_logit_softcapping,
        logit_cap=keys.final_logit_softcapping,
    )


@functools.cache
def _note_once(message: str) -> None:
    log.info(message)


# By model_type.
FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "llama": _llama,
    "mistral": _mistral,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
}
