"""The shape of a decoder, in words that belong to no checkpoint format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Stretches the slow rotary frequencies by `factor`, keeps the fast ones, blends between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    activation: Activation
    embedding_scale: float
    norm_epsilon: float
    norm_gain_offset: float  # Gemma stores each gain less one.
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_head: bool
    # From the decoder's name for a tensor to the checkpoint's, with {layer} to fill in.
    tensor_names: Mapping[str, str]
