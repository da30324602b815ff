"""A decoder's configuration, independent of any checkpoint format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from slipstream_engine.quantization import Recipe

Activation = Literal["silu", "gelu_tanh"]
Shape = tuple[int, ...]

# Every other tensor belongs to a layer.
OUTSIDE_LAYERS = ("embedding", "final_norm", "head")
# A layer has either a dense MLP, or a router and these tensors for each of its experts.
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
_DENSE_ROLES = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias")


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
class Experts:
    count: int  # In each layer that has them.
    per_token: int
    width: int  # Of each expert's MLP.
    renormalize: bool  # Whether the weights of a token's experts are scaled to add up to one.
    layers: tuple[int, ...]  # The others have a dense MLP.
    # Each way in which checkpoints name the router and EXPERT_ROLES, as in `tensor_names`. A name
    # without {expert} holds all experts, along a first axis.
    spellings: tuple[Mapping[str, str], ...]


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
    experts: Experts | None = None
    # The recipes that a quantized checkpoint has fixed, by plain name. A layer's experts have one
    # entry for each role, under its name without an expert.
    stored_recipes: Mapping[str, Recipe] = field(default_factory=dict)
    norm_gain_offset: float = 0.0  # Gemma stores each gain minus one.
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # Multiplies the usual 1 / sqrt(head_size).
    logit_scale: float = 1.0
    score_cap: float | None = None  # A score becomes cap * tanh(score / cap),
    logit_cap: float | None = None  # and so does a logit.

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def long_rope_above(self) -> int | None:
        """LongRoPE's threshold, which all layers that have one agree on."""
        return next(filter(None, (layer.rope.long_above for layer in self.attention)), None)

    @property
    def has_dense_mlp(self) -> bool:
        """Whether any layer has one."""
        return not self.experts or len(self.experts.layers) < self.layers

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def roles(self, layer: int) -> list[str]:
        """The roles of a layer's tensors, and of those outside the layers."""
        roles = [role for role in self.tensor_names if role != "head" or not self.tied_head]
        if self.experts_of(layer):
            return [*(role for role in roles if role not in _DENSE_ROLES), "router", *EXPERT_ROLES]
        return roles

    def plain_names(self, role: str, layer: int) -> list[str]:
        """The name of a role's tensor, or those of its experts."""
        if self.experts and role in EXPERT_ROLES:
            return [plain_name(role, layer, expert) for expert in range(self.experts.count)]
        return [plain_name(role, layer)]

    def shape_of(self, role: str) -> Shape:
        """A matrix is [outputs, inputs]."""
        if role in ("query_norm", "key_norm"):
            return (self.head_size,)
        if role.endswith("_norm"):
            return (self.width,)
        if role.endswith("_bias"):
            return self.shape_of(role.removesuffix("_bias"))[:1]
        experts, expert_width = (self.experts.count, self.experts.width) if self.experts else (0, 0)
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
            "router": (experts, self.width),
            "expert_gate": (expert_width, self.width),
            "expert_up": (expert_width, self.width),
            "expert_down": (self.width, expert_width),
        }[role]

    def tensors(self) -> dict[str, Shape]:
        """The shape of every tensor that the decoder needs, by plain name."""
        return {
            name: self.shape_of(role)
            for layer in range(self.layers)
            for role in self.roles(layer)
            for name in self.plain_names(role, layer)
        }


def plain_name(role: str, layer: int = 0, expert: int | None = None) -> str:
    """A tensor's format-independent name, which readers yield and converted checkpoints store."""
    if role in OUTSIDE_LAYERS:
        return role
    return f"layers/{layer}/{role}" if expert is None else f"layers/{layer}/experts/{expert}/{role}"


def role_of(name: str) -> str:
    return name.rpartition("/")[2]


def layer_of(name: str) -> int:
    """Zero for a tensor outside the layers."""
    return 0 if name in OUTSIDE_LAYERS else int(name.split("/")[1])
