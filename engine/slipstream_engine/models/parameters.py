"""The decoder's weights, as a tree of parts.

A field is None if the layer lacks it. weights/sharding.py says which tensors make up each.
"""

from typing import Generic, NamedTuple, TypeVar

# The same trees hold arrays, and descriptions of how to load them.
M = TypeVar("M")
V = TypeVar("V")


class SelfAttention(NamedTuple, Generic[M, V]):
    # width -> queries, keys, values and output gates. It is one matrix unless their recipes differ.
    qkv: tuple[M, ...]
    qkv_bias: V | None
    query_norm: V | None  # [head_size]
    key_norm: V | None  # [head_size]
    sinks: V | None  # [heads]
    attention_out: M  # heads * head_size -> width
    attention_out_bias: V | None
    attention_out_norm: V | None  # [width]


class LinearAttention(NamedTuple, Generic[M, V]):
    """A Gated DeltaNet."""

    qkvz: tuple[M, ...]  # width -> channels + value_width
    ba: M  # width -> 2 * value_heads
    conv: V  # [channels * taps]
    delta_a_log: V  # [value_heads]
    delta_dt_bias: V  # [value_heads]
    delta_gain: V  # [value_size]
    delta_out: M  # value_width -> width


class Mlp(NamedTuple, Generic[M, V]):
    gate_up: M  # width -> 2 * mlp_width
    gate_up_bias: V | None
    down: M  # mlp_width -> width
    down_bias: V | None


class MixtureOfExperts(NamedTuple, Generic[M, V]):
    router: M  # width -> experts, and one more if the dense MLP beside them has a gate
    router_bias: V | None
    expert_gate_up: M
    expert_gate_up_bias: V | None  # [experts, 2 * their width]
    expert_down: M
    expert_down_bias: V | None  # [experts, width]
    # Gemma 4 has norms, [width], around the router, the experts and the dense MLP.
    router_norm: V | None
    router_scales: V | None  # [experts]
    experts_norm: V | None
    experts_out_norm: V | None
    shared_out_norm: V | None


class LayerInput(NamedTuple, Generic[M, V]):
    """Adds a layer's own embedding of the token."""

    input_gate: M  # width -> per_layer_width
    input_out: M  # per_layer_width -> width
    input_out_norm: V  # [width]


class Layer(NamedTuple, Generic[M, V]):
    attention_norm: V  # [width]
    attention: SelfAttention[M, V] | LinearAttention[M, V]
    mlp_norm: V  # [width]
    mlp: Mlp[M, V] | None
    experts: MixtureOfExperts[M, V] | None
    mlp_out_norm: V | None  # [width]
    input: LayerInput[M, V] | None
    layer_scale: V | None  # [1] multiplies the residual stream


class PerLayerEmbedding(NamedTuple, Generic[M, V]):
    per_layer_embedding: M  # layers * per_layer_width -> vocab
    per_layer_projection: M  # width -> layers * per_layer_width
    per_layer_norm: V  # [per_layer_width]


class Weights(NamedTuple, Generic[M, V]):
    embedding: M  # width -> vocab
    per_layer: PerLayerEmbedding[M, V] | None
    layers: tuple[Layer[M, V], ...]
    final_norm: V  # [width]
    head: M | None  # width -> vocab, or None if it is tied to the embedding
