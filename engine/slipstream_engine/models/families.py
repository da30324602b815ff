"""The model families. Each is a config and a map of tensor names."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import Experts, ModelConfig, Rope
from slipstream_engine.models.config_json import Json, Keys, build_config, read_keys
from slipstream_engine.models.folder import config_file, read_json
from slipstream_engine.models.tensor_names import (
    GEMMA2,
    GRANITE_EXPERTS,
    HEAD_NORMS,
    LLAMA,
    MIXTRAL_EXPERTS,
    PHI3,
    QWEN3_EXPERTS,
    biases,
)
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


def _attention_biases(keys: Keys) -> dict[str, str]:
    return biases("query", "key", "value", "attention_out") if keys.attention_bias else {}


def _llama_names(keys: Keys) -> dict[str, str]:
    return LLAMA | _attention_biases(keys) | (biases("gate", "up", "down") if keys.mlp_bias else {})


def _llama(content: Json) -> ModelConfig:
    keys = read_keys(content)
    return build_config(keys, _llama_names(keys))


def _smollm3(content: Json) -> ModelConfig:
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
    no_rope = Rope(scaling="default", frequencies=(0.0,) * (config.head_size // 2))
    attention = (
        each if rotated else dataclasses.replace(each, rope=no_rope)
        for each, rotated in zip(config.attention, rotates, strict=False)
    )
    return dataclasses.replace(config, attention=tuple(attention))


_GRANITE = dict.fromkeys(
    ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1
)


def _granite(content: Json) -> ModelConfig:
    keys = read_keys(content, **_GRANITE)
    config, residual = build_config(keys, _llama_names(keys)), keys.residual_multiplier
    # The residual stream is kept divided by its multiplier, so that layers add to it as Llama's do.
    # Only norms read it, and with epsilon divided to match they give the same.
    return dataclasses.replace(
        config,
        embedding_scale=keys.embedding_multiplier / residual,
        norm_epsilon=config.norm_epsilon / residual**2,
        score_scale=keys.attention_multiplier * config.head_size**0.5,
        logit_scale=1 / keys.logits_scaling,
    )


def _granitemoe(content: Json) -> ModelConfig:
    return _with_experts(_granite(content), read_keys(content, **_GRANITE), GRANITE_EXPERTS)


def _mixtral(content: Json) -> ModelConfig:
    keys = read_keys(
        content,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=1_000_000,
    )
    return _with_experts(build_config(keys, LLAMA, lambda layer: True), keys, MIXTRAL_EXPERTS)


def _with_experts(
    config: ModelConfig,
    keys: Keys,
    spellings: tuple[Mapping[str, str], ...],
    *,
    usual_count: int = 8,
    width: int | None = None,
    renormalize: bool = True,
    layers: Iterable[int] | None = None,
) -> ModelConfig:
    count, *others = {keys.num_local_experts, keys.num_experts} - {None} or {usual_count}
    if others:
        raise ValueError("num_experts and num_local_experts differ")
    if not (chosen := tuple(range(config.layers) if layers is None else layers)):
        return config
    if not count or keys.num_experts_per_tok > count:
        raise ValueError(f"num_experts_per_tok is {keys.num_experts_per_tok}, of {count} experts")
    experts = Experts(
        count=count,
        per_token=keys.num_experts_per_tok,
        width=width or config.mlp_width,
        renormalize=renormalize,
        layers=chosen,
        spellings=spellings,
    )
    return dataclasses.replace(config, experts=experts)


def _mistral(content: Json) -> ModelConfig:
    keys = read_keys(
        content, num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return build_config(keys, LLAMA, slides=lambda layer: True)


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
    return build_config(keys, PHI3, slides=lambda layer: True)


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}


def _qwen2(content: Json) -> ModelConfig:
    return _qwen(read_keys(content, **_QWEN), biases("query", "key", "value"))


def _qwen3(content: Json) -> ModelConfig:
    keys = read_keys(content, **_QWEN, head_dim=128)
    return _qwen(keys, HEAD_NORMS | _attention_biases(keys))


def _qwen3_moe(content: Json) -> ModelConfig:
    keys = read_keys(content, **_QWEN | {"num_key_value_heads": 4}, num_experts_per_tok=8)
    slides = (lambda layer: True) if keys.use_sliding_window else None
    config = build_config(keys, LLAMA | HEAD_NORMS | _attention_biases(keys), slides)
    sparse = range(keys.decoder_sparse_step - 1, config.layers, keys.decoder_sparse_step)
    has_none = 0 in (keys.num_experts, keys.num_local_experts)
    return _with_experts(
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
    return _any_gemma(keys, activation, LLAMA)


def _gemma2(content: Json) -> ModelConfig:
    keys = read_keys(content, **_LATER_GEMMA, attn_logit_softcapping=50, final_logit_softcapping=30)
    return _any_gemma(keys, content.get("hidden_activation"), GEMMA2, lambda layer: layer % 2 == 0)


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

    return _any_gemma(keys, content.get("hidden_activation"), GEMMA2 | HEAD_NORMS, slides)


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
    "smollm3": _smollm3,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "granite": _granite,
    "granitemoe": _granitemoe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "phi3": _phi3,
}
