"""The keys of a Hugging Face config.json that the families share, in old and new spellings."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from slipstream_engine.kernels.shapes import Activation, DeltaNet
from slipstream_engine.models.config import Attention, ModelConfig, Rope
from slipstream_engine.models.rope_settings import LARGEST, read_rope
from slipstream_engine.models.unsupported import refuse_unsupported

Json = dict[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=LARGEST)]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class _DualChunks(msgspec.Struct):
    chunk_size: Size
    local_size: Annotated[int, msgspec.Meta(ge=0)]
    original_max_position_embeddings: Size | None = None


class Keys(msgspec.Struct, kw_only=True):
    """The defaults are transformers' for Llama. Other families pass theirs to `read_keys`."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, le=LARGEST)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_local_base_freq: float | None = None  # For the layers with a window.
    rope_scaling: Json | None = None
    rope_parameters: Json | None = None
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Size | None = None
    layer_types: list[str] | None = None
    sliding_window_pattern: Size = 6
    use_sliding_window: bool | None = None
    max_window_layers: int = 28
    attention_chunk_size: Size | None = None
    dual_chunk_attention_config: _DualChunks | None = None
    query_pre_attn_scalar: _Positive | None = None
    attn_logit_softcapping: _Positive | None = None
    final_logit_softcapping: _Positive | None = None
    num_local_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None
    num_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None  # Another name for the same.
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []
    no_rope_layers: list[int] | None = None  # Despite its name, a one marks a layer with RoPE.
    no_rope_layer_interval: int = 0
    attention_multiplier: _Positive = 1.0
    embedding_multiplier: _Positive = 1.0
    residual_multiplier: _Positive = 1.0
    logits_scaling: _Positive = 1.0
    swiglu_alpha: _Positive = 1.702
    swiglu_limit: _Positive = 7.0


def read_keys(content: Json, **defaults: Any) -> Keys:
    """A null turns a default off: Mistral has a window unless it says null.

    A family honours a key that others refuse by giving it a default.
    """
    refuse_unsupported({key: value for key, value in content.items() if key not in defaults})
    given = {key: value for key, value in (defaults | content).items() if value is not None}
    return msgspec.convert(given, Keys)


def build_config(
    keys: Keys,
    tensor_names: Mapping[str, str],
    # Whether a layer has a window, unless layer_types is given.
    slides: Callable[[int], bool] | None = None,
    *,
    scaling: float | None = None,  # Of attention's scores, in place of 1 / sqrt(head_size).
    # The KV heads and the head size of each layer that has its own.
    heads: Mapping[int, tuple[int | None, int | None]] | None = None,
    delta_net: DeltaNet | None = None,  # For the layers with linear attention.
) -> ModelConfig:
    if keys.hidden_act not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"the activation {keys.hidden_act!r} is not supported; these are: {known}")
    layers: list[Attention | DeltaNet] = []
    ropes = {}
    for index, kind in enumerate(_layer_types(keys, slides, has_linear=delta_net is not None)):
        if delta_net and kind == LINEAR:
            layers.append(delta_net)
            continue
        kv_heads, size = (heads or {}).get(index, (None, None))
        kv_heads = kv_heads or keys.num_key_value_heads or keys.num_attention_heads
        size = size or keys.head_dim or keys.hidden_size // keys.num_attention_heads
        if keys.num_attention_heads % kv_heads:
            raise ValueError(
                f"{keys.num_attention_heads} attention heads cannot be grouped "
                f"over {kv_heads} KV heads"
            )
        if (kind, size) not in ropes:
            ropes[kind, size] = _rope(keys, kind, size)
        attention = Attention(
            kv_heads=kv_heads,
            head_size=size,
            rope=ropes[kind, size][0],
            window=keys.sliding_window if kind == SLIDING else None,
            score_scale=scaling * size**0.5 if scaling else 1.0,
        )
        layers.append(attention)
    if not ropes:
        raise ValueError(f"layer_types needs at least one layer of {FULL}")
    if len({rope.long_above for rope, _ in ropes.values()} - {None}) > 1:
        raise ValueError("LongRoPE needs one original_max_position_embeddings for all layers")
    trained = max(length for _, length in ropes.values())
    lengths = {None: trained} | _exact_lengths(keys, has_windows=slides is not None)
    limited_by = min(lengths, key=lengths.__getitem__)
    return ModelConfig(
        family=keys.model_type,
        vocab_size=keys.vocab_size,
        width=keys.hidden_size,
        mlp_width=keys.intermediate_size,
        heads=keys.num_attention_heads,
        attention=tuple(layers),
        max_positions=lengths[limited_by],
        limited_by=limited_by,
        activation=_ACTIVATIONS[keys.hidden_act],
        norm_epsilon=keys.rms_norm_eps,
        tied_head=keys.tie_word_embeddings,
        tensor_names=tensor_names,
    )


def _exact_lengths(keys: Keys, *, has_windows: bool) -> dict[str | None, int]:
    """For each key that asks for unimplemented attention, the length up to which that attention
    equals plain attention. Within that length the model can be served exactly."""
    lengths: dict[str | None, int] = {}
    if dual := keys.dual_chunk_attention_config:
        first_chunk = dual.chunk_size - dual.local_size
        if first_chunk <= 0:
            raise ValueError("dual_chunk_attention_config needs a chunk_size above its local_size")
        unscaled = dual.original_max_position_embeddings or first_chunk
        lengths["dual_chunk_attention_config"] = min(first_chunk, unscaled)
    if keys.attention_chunk_size:
        lengths["attention_chunk_size"] = keys.attention_chunk_size
    types = keys.layer_types
    wants_window = SLIDING in types if types else keys.use_sliding_window is not False
    if keys.sliding_window and wants_window and not has_windows:
        lengths["sliding_window"] = keys.sliding_window
    return lengths


def _layer_types(
    keys: Keys, slides: Callable[[int], bool] | None, *, has_linear: bool
) -> list[str]:
    layers, known = range(keys.num_hidden_layers), (FULL, LINEAR if has_linear else SLIDING)
    if unknown := [kind for kind in keys.layer_types or () if kind not in known]:
        raise ValueError(f"layer_types has {unknown[0]!r}, and not {' or '.join(known)}")
    if not ((slides or has_linear) and keys.layer_types):
        return [SLIDING if slides and slides(layer) else FULL for layer in layers]
    if len(keys.layer_types) != len(layers):
        raise ValueError(
            f"layer_types has {len(keys.layer_types)} entries for {len(layers)} layers"
        )
    return list(keys.layer_types)


def _rope(keys: Keys, kind: str, head_size: int) -> tuple[Rope, int]:
    newer = keys.rope_parameters or {}
    nested = bool(newer.keys() & {FULL, SLIDING})
    if nested and (stray := _beside_layer_types(newer)):
        raise ValueError(f"rope_parameters.{stray[0]} must be inside {FULL} or {SLIDING}")
    if nested and not isinstance(newer := newer.get(kind) or {}, dict):
        raise ValueError(f"rope_parameters.{kind} must be an object")
    if kind == SLIDING and keys.rope_local_base_freq:
        settings: Json = {"rope_theta": keys.rope_local_base_freq} | (newer if nested else {})
    else:
        # Where a config has both, someone added rope_scaling by hand, and it wins.
        theta = newer.get("rope_theta") or keys.rope_theta
        settings = {"rope_theta": theta} | (keys.rope_scaling or newer)
    rotary_factor = newer.get("partial_rotary_factor") or keys.partial_rotary_factor
    settings.setdefault("partial_rotary_factor", rotary_factor)
    if keys.original_max_position_embeddings:
        settings["original_max_position_embeddings"] = keys.original_max_position_embeddings
    return read_rope(settings, head_size, keys.max_position_embeddings)


def _beside_layer_types(parameters: Json) -> list[str]:
    """The settings that no layer would get. rope_theta and the default type are harmless there."""
    return [
        key
        for key, value in parameters.items()
        if key not in (FULL, SLIDING, "rope_theta") and value not in (None, "default")
    ]
