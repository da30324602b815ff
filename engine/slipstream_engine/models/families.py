"""Reads a Hugging Face config.json. A family is a config and a map of tensor names."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from slipstream_engine.checkpoints.folder import config_file, read_json
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import Activation, Llama3Scaling, ModelConfig

log = logging.getLogger(__name__)

_Size = Annotated[int, msgspec.Meta(gt=0)]

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}

_LLAMA_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{layer}.input_layernorm.weight",
    "query": "model.layers.{layer}.self_attn.q_proj.weight",
    "key": "model.layers.{layer}.self_attn.k_proj.weight",
    "value": "model.layers.{layer}.self_attn.v_proj.weight",
    "attention_out": "model.layers.{layer}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{layer}.post_attention_layernorm.weight",
    "gate": "model.layers.{layer}.mlp.gate_proj.weight",
    "up": "model.layers.{layer}.mlp.up_proj.weight",
    "down": "model.layers.{layer}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}


class _LlamaJson(msgspec.Struct, kw_only=True):
    """The keys that we read, with transformers' defaults."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    quantization_config: dict[str, Any] | None = None


_GEMMA_DEFAULTS = {
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def read_config(model: Path) -> ModelConfig:
    """Of a model as `find_model` gives it."""
    path = config_file(model)
    content = {key: value for key, value in read_json(path).items() if value is not None}
    families: dict[str, Callable[[dict[str, Any]], ModelConfig]] = {
        "llama": _llama,
        "gemma": _gemma,
    }
    if (family := str(content.get("model_type"))) not in families:
        raise SetupError(
            f"{path}: model_type {family!r} is not supported; {' and '.join(families)} are"
        )
    try:
        return families[family](content)
    except (msgspec.ValidationError, ValueError) as error:
        raise SetupError(f"{path}: {error}") from error


@functools.cache
def _note_once(message: str) -> None:
    log.info(message)


def _gemma(content: dict[str, Any]) -> ModelConfig:
    if content.get("use_bidirectional_attention"):
        raise ValueError("models with use_bidirectional_attention are not supported")
    if content.get("hidden_act") == "gelu":
        _note_once("The config names plain GELU; using the tanh form that Gemma was trained with.")
        content = content | {"hidden_act": "gelu_pytorch_tanh"}
    config = _llama(_GEMMA_DEFAULTS | content)
    return dataclasses.replace(config, embedding_scale=config.width**0.5, norm_gain_offset=1.0)


def _llama(content: dict[str, Any]) -> ModelConfig:
    source = msgspec.convert(content, _LlamaJson)
    for feature in ("attention_bias", "mlp_bias", "quantization_config"):
        if getattr(source, feature):
            raise ValueError(f"models with {feature} are not supported")
    if source.hidden_act not in _ACTIVATIONS:
        known = " and ".join(_ACTIVATIONS)
        raise ValueError(f"hidden_act {source.hidden_act!r} is not supported; {known} are")
    heads = source.num_attention_heads
    kv_heads = source.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot be grouped over {kv_heads} KV heads")
    head_size = source.head_dim or source.hidden_size // heads
    if head_size % 2 or not head_size:
        raise ValueError(f"RoPE turns pairs, so a head cannot have {head_size} elements")
    rope = source.rope_parameters or source.rope_scaling or {}
    return ModelConfig(
        vocab_size=source.vocab_size,
        width=source.hidden_size,
        mlp_width=source.intermediate_size,
        layers=source.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=source.max_position_embeddings,
        activation=_ACTIVATIONS[source.hidden_act],
        embedding_scale=1.0,
        norm_epsilon=source.rms_norm_eps,
        norm_gain_offset=0.0,
        rope_theta=float(rope.get("rope_theta", source.rope_theta)),
        rope_scaling=_rope_scaling(rope),
        tied_head=source.tie_word_embeddings,
        tensor_names=_LLAMA_TENSORS,
    )


def _rope_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind == "llama3":
        return msgspec.convert(rope, Llama3Scaling)
    raise ValueError(f"RoPE scaling {kind!r} is not supported; 'llama3' is")
