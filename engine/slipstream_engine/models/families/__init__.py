"""The model families. Each is a config and a map of tensor names."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.config_json import Json
from slipstream_engine.models.families import gemma, gemma4, gpt_oss, llama, qwen
from slipstream_engine.models.families.common import text_config
from slipstream_engine.models.folder import config_file, read_json
from slipstream_engine.models.sentence_transformers import as_embedding_model, is_embedding_model
from slipstream_engine.models.unsupported import refuse_other_classes

# By model_type.
FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "llama": llama.llama,
    "smollm3": llama.smollm3,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "granite": llama.granite,
    "granitemoe": llama.granitemoe,
    "phi3": llama.phi3,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen.qwen3_5_text,
    "qwen3_5_moe_text": qwen.qwen3_5_moe_text,
    "gpt_oss": gpt_oss.gpt_oss,
}
# These put a vision tower beside the text model.
WRAPPERS = [name.removesuffix("_text") for name in FAMILIES if name.endswith("_text")]


def read_config(model: Path) -> ModelConfig:
    """From a model's folder, or from its config.json."""
    path = config_file(model)
    content = read_json(path)
    if (family := str(content.get("model_type"))) not in (known := sorted([*FAMILIES, *WRAPPERS])):
        raise SetupError(
            f"{path}: model_type {family!r} is not supported; these are: {', '.join(known)}"
        )
    try:
        refuse_other_classes(content, embeds=(embeds := is_embedding_model(model)))
        content = text_config(content) if family in WRAPPERS else content
        config = FAMILIES[content["model_type"]](content)
        is_partial = any(
            2 * len(x.rope.frequencies) < x.head_size for x in config.softmax_attention
        )
        if is_partial and not family.startswith(("phi3", "qwen3_5")):
            raise ValueError("partial_rotary_factor is supported only for phi3 and Qwen3.5")
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"):
            if content.get(key) and not family.startswith("gemma"):
                raise ValueError(f"{key} is supported only for Gemma")
    except (msgspec.ValidationError, ValueError) as error:
        raise SetupError(f"{path}: {error}") from error
    return as_embedding_model(config, model) if embeds else config
