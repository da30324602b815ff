"""A decoder's configuration, independent of any checkpoint format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]
Shape = tuple[int, ...]

# Every other tensor belongs to a layer.
OUTSIDE_LAYERS = ("embedding", "final_norm", "head")


@dataclass(frozen=True, kw_only=True)
class Rope:
    scaling: str  # As config.json names it.
    frequencies: tuple[float, ...]  # [rotated pairs]; a head's other pairs are not rotated
    amplitude: float = 1.0  # Of cos and sin.
    # LongRoPE's second set, for a sequence of more than `long_above` tokens.
    long_frequencies: tuple[float, ...] = ()
    long_above: int | None = None


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What may differ from one layer to the next."""

    rope: Rope
    window: int | None  # A query sees this many keys at most, its own included.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    attention: tuple[Attention, ...]  # By layer.
    max_positions: int
    # The config.json key that limits `max_positions`, because the decoder does not implement it.
    limited_by: str | None = None
    activation: Activation
    norm_epsilon: float
    tied_head: bool
    # From a tensor's role to its Hugging Face name, with {layer} to fill in. The model has the
    # biases and norms that are named here. Roles that share a name are stacked, in this order.
    tensor_names: Mapping[str, str]
    norm_gain_offset: float = 0.0  # Gemma stores each gain minus one.
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # Multiplies the usual 1 / sqrt(head_size).
    score_cap: float | None = None  # A score becomes cap * tanh(score / cap),
    logit_cap: float | None = None  # and so does a logit.

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def long_rope_above(self) -> int | None:
        """LongRoPE's threshold, which all layers that have one agree on."""
        return next(filter(None, (layer.rope.long_above for layer in self.attention)), None)

    def shape_of(self, role: str) -> Shape:
        """A matrix is [outputs, inputs]."""
        if role in ("query_norm", "key_norm"):
            return (self.head_size,)
        if role.endswith("_norm"):
            return (self.width,)
        if role.endswith("_bias"):
            return self.shape_of(role.removesuffix("_bias"))[:1]
        return {
            "embedding": (self.vocab_size, self.width),
            "head": (self.vocab_size, self.width),
            "query": (self.heads * self.head_size, self.width),
            "key": (self.kv_heads * self.head_size, self.width),
            "value": (self.kv_heads * self.head_size, self.width),
            "attention_out": (self.width, self.heads * self.head_size),
            "gate": (self.mlp_width, self.width),
            "up": (self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }[role]

    def tensors(self) -> dict[str, Shape]:
        """The shape of every tensor that the decoder needs, by plain name."""
        return {
            plain_name(role, layer): self.shape_of(role)
            for layer in range(self.layers)
            for role in self.tensor_names
            if role != "head" or not self.tied_head
        }


def plain_name(role: str, layer: int = 0) -> str:
    """A tensor's format-independent name, which readers yield and converted checkpoints store."""
    return role if role in OUTSIDE_LAYERS else f"layers/{layer}/{role}"


def role_of(name: str) -> str:
    return name.rpartition("/")[2]
