"""A decoder's configuration, independent of any checkpoint format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from slipstream_engine.contract import Pooling
from slipstream_engine.kernels.shapes import Activation, DeltaNet
from slipstream_engine.quantization import Recipe

Shape = tuple[int, ...]

# Every other tensor belongs to a layer.
OUTSIDE_LAYERS = (
    *("embedding", "final_norm", "head"),
    *("per_layer_embedding", "per_layer_projection", "per_layer_norm"),
)
LOOKED_UP = ("embedding", "per_layer_embedding")
# Each expert has these, and may have their biases.
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
_DENSE_ROLES = ("gate", "up", "down")
_VALUE_ROLES = ("value",)
_KEY_ROLES = ("key", "key_norm")
_ATTENTION_ROLES = (
    *("query", "query_norm", "output_gate", "sinks", "attention_out"),
    *(_KEY_ROLES + _VALUE_ROLES),
)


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
    """Softmax attention over a paged cache, as one layer has it."""

    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None  # A query sees this many keys at most, its own included.
    score_scale: float = 1.0  # Multiplies the usual 1 / sqrt(head_size).
    keys_are_values: bool = False  # One projection gives both.
    kv_source: int | None = None  # The earlier layer whose keys and values it shares.


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int  # In each layer that has them.
    per_token: int
    width: int  # Of each expert's MLP.
    renormalize: bool  # Whether the weights of a token's experts are scaled to add up to one.
    layers: tuple[int, ...]  # The others have a dense MLP.
    # Each way in which checkpoints name the roles that only these layers have, as in
    # `tensor_names`. An expert's name without {expert} holds all experts, along a first axis.
    spellings: tuple[Mapping[str, str], ...]
    transposed: bool = False  # Checkpoints hold the experts' matrices as [inputs, outputs].
    shared: bool = False  # These layers have a dense MLP too, which every token takes.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    attention: tuple[Attention | DeltaNet, ...]  # By layer.
    max_positions: int
    # The config.json key that limits `max_positions`, because the decoder does not implement it.
    limited_by: str | None = None
    activation: Activation
    norm_epsilon: float
    tied_head: bool
    # From a tensor's role to its Hugging Face name, with {layer} to fill in. The model has the
    # biases and norms that are named here. Roles that share a name are stacked, in this order.
    tensor_names: Mapping[str, str]
    # Where a name's two roles take turns instead, the rows of a turn, by the first role.
    interleaved: Mapping[str, int] = field(default_factory=dict)
    experts: Experts | None = None
    double_mlp_layers: tuple[int, ...] = ()  # Their MLP is twice as wide.
    per_layer_width: int = 0  # Of the embedding that each layer adds of its own.
    normed_values: bool = False  # Attention's values pass a norm that has no gain.
    swiglu: tuple[float, float] = (1.0, math.inf)  # The alpha and the limit of swigluoai.
    # The recipes that a quantized checkpoint has fixed, by plain name. A layer's experts have one
    # entry for each role, under its name without an expert.
    stored_recipes: Mapping[str, Recipe] = field(default_factory=dict)
    norm_gain_offset: float = 0.0  # Gemma stores each gain minus one.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    score_cap: float | None = None  # A score becomes cap * tanh(score / cap),
    logit_cap: float | None = None  # and so does a logit.
    pooling: Pooling | None = None  # An embedding model has it, and no head of its own.

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def softmax_attention(self) -> list[Attention]:
        """That of the layers which have it, which at least one does."""
        return [layer for layer in self.attention if isinstance(layer, Attention)]

    @property
    def attention_kinds(self) -> dict[Attention, int]:
        """The first layer of each kind that the kernels tell apart, and how many are like it."""
        kinds: dict[tuple[int, int, int | None], list[Attention]] = {}
        for layer in self.softmax_attention:
            kinds.setdefault((layer.kv_heads, layer.head_size, layer.window), []).append(layer)
        return {alike[0]: len(alike) for alike in kinds.values()}

    @property
    def first_attention(self) -> Attention:
        """For the families whose layers all have heads of one shape."""
        return self.softmax_attention[0]

    @property
    def delta_net(self) -> DeltaNet | None:
        """That of the other layers, which are all alike."""
        return next((layer for layer in self.attention if isinstance(layer, DeltaNet)), None)

    @property
    def long_rope_above(self) -> int | None:
        """LongRoPE's threshold, which all layers that have one agree on."""
        return next(filter(None, (x.rope.long_above for x in self.softmax_attention)), None)

    @property
    def has_dense_mlp(self) -> bool:
        """Whether any layer has one."""
        return not self.experts or self.experts.shared or len(self.experts.layers) < self.layers

    @property
    def expert_spellings(self) -> tuple[Mapping[str, str], ...]:
        """`Experts.spellings`. A dense model has one, which names nothing."""
        return self.experts.spellings if self.experts else ({},)

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def roles(self, layer: int) -> list[str]:
        """The roles of a layer's tensors, and of those outside the layers."""
        attention, experts = self.attention[layer], self.experts_of(layer)
        lacking = {"head"} if self.tied_head else set()
        if isinstance(attention, DeltaNet):
            lacking.update(_ATTENTION_ROLES)
        else:
            lacking.update(role for role in self.tensor_names if role.startswith("delta_"))
            if attention.kv_source is not None:
                lacking.update(_KEY_ROLES + _VALUE_ROLES)
            elif attention.keys_are_values:
                lacking.update(_VALUE_ROLES)
        if experts and not experts.shared:
            lacking.update(_DENSE_ROLES)
        roles = [x for x in self.tensor_names if lacking.isdisjoint((x, x.removesuffix("_bias")))]
        return [*roles, *experts.spellings[0]] if experts else roles

    def plain_names(self, role: str, layer: int) -> list[str]:
        """The name of a role's tensor, or those of its experts."""
        if self.experts and is_per_expert(role):
            return [plain_name(role, layer, expert) for expert in range(self.experts.count)]
        return [plain_name(role, layer)]

    def shape_of(self, role: str, layer: int) -> Shape:
        """A matrix is [outputs, inputs]. Every other tensor is flat."""
        width, attention = self.width, self.attention[layer]
        mlp_width = self.mlp_width * (2 if layer in self.double_mlp_layers else 1)
        experts, expert_width = (self.experts.count, self.experts.width) if self.experts else (0, 0)
        own = self.per_layer_width
        shapes: dict[str, Shape] = {
            "embedding": (self.vocab_size, width),
            "head": (self.vocab_size, width),
            "gate": (mlp_width, width),
            "up": (mlp_width, width),
            "down": (width, mlp_width),
            "router": (experts, width),
            "shared_gate": (1, width),
            "router_scales": (experts,),
            "expert_gate": (expert_width, width),
            "expert_up": (expert_width, width),
            "expert_down": (width, expert_width),
            "per_layer_embedding": (self.vocab_size, self.layers * own),
            "per_layer_projection": (self.layers * own, width),
            "per_layer_norm": (own,),
            "input_gate": (own, width),
            "input_out": (width, own),
            "layer_scale": (1,),
        }
        if isinstance(attention, DeltaNet):
            shapes |= _delta_net_shapes(attention, width)
        else:
            shapes |= _attention_shapes(attention, self.heads, width)
        if role in shapes:
            return shapes[role]
        return (width,) if role.endswith("_norm") else shapes[role.removesuffix("_bias")][:1]

    def tensors(self) -> dict[str, Shape]:
        """The shape of every tensor that the decoder needs, by plain name."""
        shapes: dict[str, Shape] = {}
        for layer in range(self.layers):
            for role in self.roles(layer):
                shapes |= dict.fromkeys(self.plain_names(role, layer), self.shape_of(role, layer))
        return shapes


def _attention_shapes(attention: Attention, heads: int, width: int) -> dict[str, Shape]:
    size = attention.head_size
    return {
        **dict.fromkeys(("query", "output_gate"), (heads * size, width)),
        **dict.fromkeys(("key", "value"), (attention.kv_heads * size, width)),
        **dict.fromkeys(("query_norm", "key_norm"), (size,)),
        "sinks": (heads,),
        "attention_out": (width, heads * size),
    }


def _delta_net_shapes(sizes: DeltaNet, width: int) -> dict[str, Shape]:
    return {
        **dict.fromkeys(("delta_query", "delta_key"), (sizes.key_width, width)),
        **dict.fromkeys(("delta_value", "delta_z"), (sizes.value_width, width)),
        **dict.fromkeys(("delta_b", "delta_a"), (sizes.value_heads, width)),
        **dict.fromkeys(("delta_query_conv", "delta_key_conv"), (sizes.key_width * sizes.taps,)),
        "delta_value_conv": (sizes.value_width * sizes.taps,),
        **dict.fromkeys(("delta_a_log", "delta_dt_bias"), (sizes.value_heads,)),
        "delta_gain": (sizes.value_size,),
        "delta_out": (width, sizes.value_width),
    }


def is_per_expert(role: str) -> bool:
    return role.removesuffix("_bias") in EXPERT_ROLES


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
