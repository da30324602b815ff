"""Chooses the recipe of each of a model's tensors, from its config alone."""

from slipstream_engine.models.config import ModelConfig, plain_name
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import Recipe


def recipe_for(config: ModelConfig, role: str, layer: int, quantization: Quantization) -> Recipe:
    if stored := config.stored_recipes.get(plain_name(role, layer)):
        return stored
    # A router is small, and an error in it would change which experts run.
    if len(config.shape_of(role)) == 1 or role == "router":
        return "none"
    if quantization == "int4" and _loses_most(config, role, layer):
        return "int8"
    return quantization


def _loses_most(config: ModelConfig, role: str, layer: int) -> bool:
    # The errors of the embedding and the head reach the logits directly.
    return role in ("embedding", "head")
