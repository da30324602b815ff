"""A layer's MLP: dense, a mixture of experts, or both side by side."""

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import GatedActivation, Matrix
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.layers.shard import Shard, align, all_reduce, shard_count
from slipstream_engine.models.parameters import Layer, MixtureOfExperts
from slipstream_engine.platform.devices import AXIS


def add_mlp(
    shard: Shard,
    layer: Layer[Matrix, jax.Array],
    x: jax.Array,  # [tokens, width] the residual stream
) -> jax.Array:
    mlp, experts, norm = layer.mlp, layer.experts, shard.norm(layer.mlp_norm)
    if mlp is None:
        assert experts
        if shard_count() == 1:
            return _routed(shard, experts, x, layer.mlp_norm, residual=x)[0]
        return x + all_reduce(_routed(shard, experts, x, layer.mlp_norm)[0])
    wide = shard.kernels.linear(
        x, mlp.gate_up, shard.live, norm, bias=mlp.gate_up_bias, gate=_activation(shard.config)
    )
    if experts is None:
        return shard.add_projection(x, wide, mlp.down, mlp.down_bias, layer.mlp_out_norm)
    shared = shard.partial_product(wide, mlp.down)
    routed, shared_gate = _routed(shard, experts, x, layer.mlp_norm)
    if shared_gate is not None:
        return x + all_reduce(routed + (jax.nn.sigmoid(shared_gate) * shared).astype(x.dtype))
    assert experts.shared_out_norm is not None and experts.experts_out_norm is not None
    gains = jnp.stack([experts.shared_out_norm, experts.experts_out_norm])[:, None]
    both = shard.normed(all_reduce(jnp.stack([shared, routed])), gains)  # [2, tokens, width]
    # Unlike a plain sum of two products, a reduction rounds alike in every bucket on a CPU.
    return x + shard.normed(both.sum(axis=0), layer.mlp_out_norm)


def _routed(
    shard: Shard,
    experts: MixtureOfExperts[Matrix, jax.Array],
    x: jax.Array,
    gain: jax.Array,  # [width] of the norm before them, unless they have their own
    residual: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """This shard's term of the experts' sum, and the dense MLP's gate, [tokens, 1], if any."""
    config, kernels, sizes = shard.config, shard.kernels, shard.config.experts
    assert sizes
    norm = router_norm = shard.norm(gain if experts.experts_norm is None else experts.experts_norm)
    if experts.router_norm is not None:
        router_norm = shard.norm(experts.router_norm * config.width**-0.5)
    scores = kernels.linear(
        x, experts.router, shard.live, router_norm, bias=experts.router_bias, float32=True
    )
    choices, weights = kernels.topk_softmax(  # [tokens, per_token]
        scores[:, : sizes.count], shard.live, sizes.per_token, renormalize=sizes.renormalize
    )
    if experts.router_scales is not None:
        weights *= experts.router_scales[choices]
    # Every shard routes alike, and has either its own experts or a part of each one's width.
    down, down_bias, index = experts.expert_down, experts.expert_down_bias, jax.lax.axis_index(AXIS)
    if has_own := down.experts < sizes.count:
        choices -= index * down.experts
    elif down_bias is not None and shard_count() > 1:
        down_bias *= index == 0
    wide = kernels.grouped_linear(
        x,
        experts.expert_gate_up,
        choices,
        norm,
        bias=experts.expert_gate_up_bias,
        gate=_activation(config),
    )
    wide = wide if has_own else align(wide, down)
    routed = kernels.grouped_linear(
        wide, down, choices, bias=down_bias, weights=weights, residual=residual
    )
    return routed, scores[:, sizes.count :] if experts.router.outputs > sizes.count else None


def _activation(config: ModelConfig) -> GatedActivation:
    return GatedActivation(config.activation, *config.swiglu)
