"""Chooses the recipe of each of a model's tensors, from its config alone."""

import math
from fractions import Fraction

from slipstream_engine.models.config import EXPERT_ROLES, ModelConfig, layer_of, plain_name, role_of
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import Recipe

# Under int4, at most this share of the layers' weights stays in int8, for 5.1 bits on average.
_INT8_SHARE = Fraction(1, 10)
_MLP_ROLES = ("gate", "up", "down")


def recipe_for(config: ModelConfig, name: str, quantization: Quantization) -> Recipe:
    """The recipe of the tensor with this plain name."""
    role, layer = role_of(name), layer_of(name)
    if stored := config.stored_recipes.get(plain_name(role, layer)):
        return stored
    # A router is small, and an error in it would change which experts run.
    if len(config.shape_of(role)) == 1 or role == "router":
        return "none"
    if quantization == "int4" and _loses_most(config, role, layer):
        return "int8"
    return quantization


def _loses_most(config: ModelConfig, role: str, layer: int) -> bool:
    """Whether a matrix keeps eight bits in a model of four.

    Values, the last layer's MLP and keys lose the most for their size. In that order, each kind
    is taken if it still fits in `_INT8_SHARE`.
    """
    if role in ("embedding", "head"):  # Their errors reach the logits directly.
        return True
    if role not in ("value", "key"):
        if layer < config.layers - 1 or role not in (*_MLP_ROLES, *EXPERT_ROLES):
            return False
        role = "last_mlp"
    # Memory follows the weights that are stored, and speed those that a token reads.
    experts = config.experts
    stored = _shares(config, experts.count if experts else 0)
    read = _shares(config, experts.per_token if experts else 0)
    taken: list[str] = []
    for kind in stored:
        if all(sum(shares[x] for x in (*taken, kind)) <= _INT8_SHARE for shares in (stored, read)):
            taken.append(kind)
    return role in taken


def _shares(config: ModelConfig, experts: int) -> dict[str, Fraction]:
    """Each kind's share of the layers' weights, with this many experts where a layer has them."""

    def size(*roles: str) -> int:
        return sum(math.prod(config.shape_of(role)) for role in roles)

    dense, sparse = size(*_MLP_ROLES), experts * size(*EXPERT_ROLES)
    mlps = [sparse if config.experts_of(layer) else dense for layer in range(config.layers)]
    total = config.layers * size("query", "key", "value", "attention_out") + sum(mlps)
    return {
        "value": Fraction(config.layers * size("value"), total),
        "last_mlp": Fraction(mlps[-1], total),
        "key": Fraction(config.layers * size("key"), total),
    }
