"""What each precision loses, as the recipe `cpu-reference-quality` measured it."""

import dataclasses

from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.models.recipes import recipe_for

MODEL = "SmolLM2-360M"

# How much perplexity rose over float32, in percent.
WEIGHTS = {"none": 0.0, "int8": 0.29, "w8a8": 0.58, "int4": 3.55}
INT8_CACHE = 0.14  # On top of int8 weights.


def perplexity_rise(quantization: str, kv_cache_dtype: str) -> float:
    return WEIGHTS[quantization] + INT8_CACHE * (kv_cache_dtype == "int8")


def loss_text(quantization: str, kv_cache_dtype: str) -> str:
    parts = [f"{quantization} weights"] * (quantization != "none")
    parts += ["an int8 cache"] * (kv_cache_dtype == "int8")
    if not parts:
        return "no loss, since nothing is quantized"
    rise = perplexity_rise(quantization, kv_cache_dtype)
    size = "a large loss" if rise > 1 else "a small loss"
    return f"{size} from {' and '.join(parts)}: {MODEL}'s perplexity rises by {rise:.1f}%"


def is_measured(engine: EngineSpec) -> bool:
    """Whether the weights have the recipes that were measured, and not a checkpoint's own."""
    plain = dataclasses.replace(engine.config, stored_recipes={})
    return not engine.checkpoint.storage() and all(
        recipe == recipe_for(plain, key, engine.options.quantization)
        for key, recipe in engine.config.stored_recipes.items()
    )


def unmeasured_text(engine: EngineSpec) -> str:
    options = engine.options
    # A checkpoint in MXFP4 leaves all but its experts to --quantization.
    adds = options.quantization != "none" and not engine.checkpoint.is_quantized()
    parts = [f"{options.quantization} for its other weights"] * adds
    parts += ["an int8 cache"] * (options.kv_cache_dtype == "int8")
    more = f", with {' and '.join(parts)}" * bool(parts)
    return f"that of the checkpoint's own quantization{more}, which was not measured"
