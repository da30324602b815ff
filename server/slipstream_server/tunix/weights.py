"""Gives the parameters of Tunix's Llama, Qwen and Gemma models Hugging Face's names and shapes."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping

import jax

_Convert = Callable[[jax.Array], jax.Array]


def _same(x: jax.Array) -> jax.Array:
    return x


@jax.jit
def _inputs_first(x: jax.Array) -> jax.Array:  # [inputs, *outputs] -> [outputs, inputs]
    return x.reshape(len(x), -1).T


@jax.jit
def _outputs_last(x: jax.Array) -> jax.Array:  # [*inputs, outputs] -> [outputs, inputs]
    return x.reshape(-1, x.shape[-1]).T


@jax.jit
def _by_head(x: jax.Array) -> jax.Array:  # [heads, inputs, head_size] -> [outputs, inputs]
    return x.mT.reshape(-1, x.shape[1])


def _part(convert: _Convert, index: int) -> _Convert:
    return lambda x: convert(x[index])


def _fused(*projections: str) -> dict[str, _Convert]:
    return {f"self_attn.{x}_proj.weight": _part(_by_head, at) for at, x in enumerate(projections)}


_NORMS = {
    "input_layernorm.w": "input_layernorm",
    "post_attention_layernorm.w": "post_attention_layernorm",
    "attn.q_norm.w": "self_attn.q_norm",
    "attn.k_norm.w": "self_attn.k_norm",
    "pre_attention_norm.scale": "input_layernorm",
    "post_attn_norm.scale": "post_attention_layernorm",
    "post_attention_norm.scale": "post_attention_layernorm",
    "pre_ffw_norm.scale": "pre_feedforward_layernorm",
    "post_ffw_norm.scale": "post_feedforward_layernorm",
    "attn._query_norm.scale": "self_attn.q_norm",
    "attn._key_norm.scale": "self_attn.k_norm",
    "post_per_layer_input_norm.scale": "post_per_layer_input_norm",
    "dense_post_ffw_norm.scale": "post_feedforward_layernorm_1",
    "moe_pre_ffw_norm.scale": "pre_feedforward_layernorm_2",
    "moe_post_ffw_norm.scale": "post_feedforward_layernorm_2",
}
# Each of Tunix's parameters, and the tensors that are made from it.
_IN_LAYER: dict[str, dict[str, _Convert]] = {
    **{path: {f"{name}.weight": _same} for path, name in _NORMS.items()},
    **{f"mlp.{x}_proj.kernel": {f"mlp.{x}_proj.weight": _inputs_first} for x in ("gate", "up")},
    "mlp.down_proj.kernel": {"mlp.down_proj.weight": _inputs_first},
    # Llama and Qwen.
    **{f"attn.{x}_proj.w": {f"self_attn.{x}_proj.weight": _inputs_first} for x in "qkv"},
    **{f"attn.{x}_bias": {f"self_attn.{x}_proj.bias": _same} for x in "qkv"},
    "attn.o_proj.w": {"self_attn.o_proj.weight": _outputs_last},
    "mlp.router.kernel": {"mlp.gate.weight": _inputs_first},
    # Gemma.
    **{f"attn.{x}_einsum.w": {f"self_attn.{x}_proj.weight": _by_head} for x in "qk"},
    "attn.kv_einsum.w": _fused("k", "v"),
    "attn.qkv_einsum.w": _fused("q", "k", "v"),
    "attn.attn_vec_einsum.w": {"self_attn.o_proj.weight": _outputs_last},
    # Gemma 4.
    "skip_scale": {"layer_scalar": _same},
    "per_layer_input_gate.w": {"per_layer_input_gate.weight": _inputs_first},
    "per_layer_projection.w": {"per_layer_projection.weight": _inputs_first},
    "moe.router_logits": {"router.proj.weight": _inputs_first},
    "moe.router_scale": {"router.scale": _same},
    "moe.per_expert_scale": {"router.per_expert_scale": _same},
    "moe.gating_einsum": {"experts.gate_up_proj": lambda x: x.reshape(len(x), -1, x.shape[-1])},
    "moe.linear": {"experts.down_proj": lambda x: x.mT},
}
_OUTSIDE_LAYERS: dict[str, dict[str, _Convert]] = {
    "embedder.input_embedding": {"model.embed_tokens.weight": _same},
    "final_norm.w": {"model.norm.weight": _same},
    "final_norm.scale": {"model.norm.weight": _same},
    "lm_head.w": {"lm_head.weight": _inputs_first},
    "embedder.per_layer_input_embedding": {
        "model.embed_tokens_per_layer.weight": lambda x: x.reshape(len(x), -1)
    },
    "embedder.per_layer_model_projection.w": {
        "model.per_layer_model_projection.weight": _inputs_first
    },
    "embedder.per_layer_projection_norm.scale": {"model.per_layer_projection_norm.weight": _same},
}
_FOR_IMAGES = ("vision_encoder.", "embedder.mm_")  # Prompts are text, so these play no part.


class HuggingFaceWeights(Mapping[str, jax.Array]):
    """Each tensor is made when it is read, so that no second copy of the model is held.

    `params` is keyed by Tunix's paths, such as `layers.0.attn.q_proj.w`.
    """

    def __init__(self, params: Mapping[str, jax.Array], model_type: str) -> None:
        self._makers = {
            name: functools.partial(convert, array)
            for path, array in params.items()
            if not path.startswith(_FOR_IMAGES)
            for name, convert in _tensors_of(path, array, model_type).items()
        }

    def __getitem__(self, name: str) -> jax.Array:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def _tensors_of(path: str, array: jax.Array, model_type: str) -> dict[str, _Convert]:
    if path in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[path]
    if "_lora_" in path:
        raise ValueError(f"{path} is a LoRA factor, and SlipstreamRollout takes only full weights")
    found = re.fullmatch(r"(layers\.\d+)\.(.+)", path)
    layer, rest = found.groups() if found else ("", "")
    if model_type == "gemma" and rest == "pre_ffw_norm.scale":
        rest = "post_attention_layernorm.w"  # The first Gemma's tensor has Llama's name.
    if rest in ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"):  # [experts, inputs, outputs]
        name = f"model.{layer}.mlp.experts.{{}}.{rest.removeprefix('mlp.')}.weight"
        return {name.format(x): _part(_inputs_first, x) for x in range(len(array))}
    if rest not in _IN_LAYER:
        raise ValueError(
            f"SlipstreamRollout knows no parameter {path}; it takes Tunix's Llama, Qwen and Gemma"
        )
    return {f"model.{layer}.{name}": convert for name, convert in _IN_LAYER[rest].items()}
