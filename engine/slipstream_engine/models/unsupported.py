"""Refuses, by name, the features of a config.json that its family does not implement.

Configs hold many keys that change no output, so an unknown one cannot be refused. These are the
keys that transformers, vLLM, MLX or a related family would act on.
"""

from typing import Any

import msgspec

# Each key, with the value that leaves it off. Null and an empty list or object are off too.
_NEUTRAL: dict[str, object] = {
    "use_bidirectional_attention": False,
    "per_layer_config": None,
    "kv_sharing_modes": None,
    "num_kv_shared_layers": 0,
    "interleaved_sliding_window": None,
    "alibi": False,
    "clip_qkv": None,
    "rope_interleave": False,
    "rope_interleaved": False,
    "rope_traditional": False,
    "rotary_pct": 1,
    "rope_pct": 1,
    "no_rope_layers": None,
    "no_rope_layer_interval": 0,
    "llama_4_scaling": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "shared_intermediate_size": 0,
    "shared_expert_intermediate_size": 0,
}
# transformers' classes that the decoder equals, in lower case, since Llama was once LLaMA.
_STEMS = (
    *("llama", "smollm3", "mistral", "ministral", "mixtral", "granite", "granitemoe"),
    *("gemma", "gemma2", "qwen2", "qwen3", "qwen3moe", "phi3", "gptoss"),
)
_WITH_VISION = ("gemma3", "gemma4", "gemma4unified", "qwen3_5", "qwen3_5moe")
_CLASSES = (
    *(f"{stem}forcausallm" for stem in (*_STEMS, *_WITH_VISION)),
    *(f"{stem}forconditionalgeneration" for stem in _WITH_VISION),
)
# An embedding model may be saved without a head.
_BASE_CLASSES = (
    *(f"{stem}model" for stem in (*_STEMS, *_WITH_VISION)),
    *(f"{stem}textmodel" for stem in _WITH_VISION),
)


class _Code(msgspec.Struct):
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None


def refuse_unsupported(content: dict[str, Any]) -> None:
    for key, neutral in _NEUTRAL.items():
        if content.get(key) not in (None, neutral, [], {}):
            raise ValueError(f"models with {key} are not supported")
    if content.get("is_causal") not in (None, True):
        raise ValueError("is_causal is false, and only causal attention is supported")
    if content.get("quantization"):
        raise ValueError(
            "quantization says that the weights are in MLX's format, which is not supported; "
            "give the original model, with --quantization"
        )


def refuse_other_classes(content: dict[str, Any], *, embeds: bool = False) -> None:
    """Refuses classifiers, bare decoders and remote code, which share their base's model_type."""
    code = msgspec.convert(content, _Code)
    classes = (*_CLASSES, *_BASE_CLASSES) if embeds else _CLASSES
    # Trainers save a model under the name of their wrapper, such as FSDPLlamaForCausalLM.
    if code.architectures and not any(x.lower().endswith(classes) for x in code.architectures):
        raise ValueError(
            f"architectures names {code.architectures[0]}, and only the causal language models "
            "of the supported families can be served, and their embedding models that have "
            "sentence-transformers' modules.json"
        )
    if embeds and (own := (code.auto_map or {}).get("AutoModel")):  # Some attend both ways.
        raise ValueError(f"auto_map names the model's own code, {own}, which is never run")
    # `architectures` names the class that saved the weights. If that is not the one in auto_map,
    # auto_map is left over from a base model, and transformers and vLLM pass over it too.
    remote = str((code.auto_map or {}).get("AutoModelForCausalLM") or "")
    name = remote.rpartition(".")[2]
    is_used = remote and name in (code.architectures or [name])
    # Phi-3 came with code that then went into transformers, under the same class name.
    if is_used and name.lower() not in _CLASSES:
        raise ValueError(f"auto_map names the model's own code, {remote}, which is never run")
