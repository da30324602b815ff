"""Gemma, Gemma 2 and Gemma 3."""

import dataclasses
import functools
import logging
from collections.abc import Callable

from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import Json, Keys, build_config, read_keys
from slipstream_engine.models.families.common import attention_biases
from slipstream_engine.models.tensor_names import GEMMA2, HEAD_NORMS, LLAMA

log = logging.getLogger(__name__)

_GEMMA = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_LATER_GEMMA = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def gemma(content: Json) -> ModelConfig:
    keys = read_keys(content, **_GEMMA, num_key_value_heads=16)
    if (activation := content.get("hidden_act")) == "gelu":  # As transformers reads it.
        _note_once("The config names plain GELU; using the tanh form that Gemma was trained with.")
        activation = None
    return _any_gemma(keys, activation, LLAMA)


def gemma2(content: Json) -> ModelConfig:
    keys = read_keys(content, **_LATER_GEMMA, attn_logit_softcapping=50, final_logit_softcapping=30)
    return _any_gemma(keys, content.get("hidden_activation"), GEMMA2, lambda layer: layer % 2 == 0)


def gemma3_text(content: Json) -> ModelConfig:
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

    return _any_gemma(keys, content.get("hidden_activation"), GEMMA2 | HEAD_NORMS, slides)


def _any_gemma(
    keys: Keys,
    activation: object,
    names: dict[str, str],
    slides: Callable[[int], bool] | None = None,
) -> ModelConfig:
    keys.hidden_act = str(activation or "gelu_pytorch_tanh")
    scaling = keys.query_pre_attn_scalar and keys.query_pre_attn_scalar**-0.5
    config = build_config(keys, names | attention_biases(keys), slides, scaling=scaling)
    return dataclasses.replace(
        config,
        embedding_scale=config.width**0.5,
        norm_gain_offset=1.0,
        score_cap=keys.attn_logit_softcapping,
        logit_cap=keys.final_logit_softcapping,
    )


@functools.cache
def _note_once(message: str) -> None:
    log.info(message)
