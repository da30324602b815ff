"""Chooses the recipe of each of a model's tensors, from its config alone."""

import math
from collections import Counter
from fractions import Fraction

from slipstream_engine.models.config import (
    EXPERT_ROLES,
    LOOKED_UP,
    OUTSIDE_LAYERS,
    ModelConfig,
    layer_of,
    plain_name,
    role_of,
)
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import Recipe

# Under int4, at most this share of the layers' weights stays in int8, for 5.1 bits on average.
_INT8_SHARE = Fraction(1, 10)
_MLP_ROLES = ("gate", "up", "down")
# These are small, and an error in them would change which experts run or what a state forgets.
GATING_ROLES = ("router", "shared_gate", "delta_b", "delta_a")


def recipe_for(config: ModelConfig, name: str, quantization: Quantization) -> Recipe:
    """The recipe of the tensor with this plain name."""
    role, layer = role_of(name), layer_of(name)
    if stored := config.stored_recipes.get(plain_name(role, layer)):
        return stored
    if len(config.shape_of(role, layer)) == 1 or role in GATING_ROLES:
        return "none"
    if quantization == "int4" and _loses_most(config, role, layer):
        return "int8"
    return quantization


def _loses_most(config: ModelConfig, role: str, layer: int) -> bool:
    """Whether a matrix keeps eight bits in a model of four.

    Values, the last layer's MLP and keys lose the most for their size. In that order, each kind
    is taken if it still fits in `_INT8_SHARE`.
    """
    if role in (*LOOKED_UP, "head"):  # No kernel looks up four bits, and the head gives the logits.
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
    sizes, total = dict.fromkeys(("value", "last_mlp", "key"), 0), 0
    for layer, count in _kinds_of_layers(config).items():
        for role in config.roles(layer):
            shape = config.shape_of(role, layer)
            if len(shape) == 1 or role in (*OUTSIDE_LAYERS, *GATING_ROLES):
                continue
            size = math.prod(shape) * (experts if role in EXPERT_ROLES else 1)
            total += count * size
            if role in sizes:
                sizes[role] += count * size
            elif layer == config.layers - 1 and role in (*_MLP_ROLES, *EXPERT_ROLES):
                sizes["last_mlp"] += size
    return {kind: Fraction(size, total) for kind, size in sizes.items()}


def _kinds_of_layers(config: ModelConfig) -> dict[int, int]:
    """The last layer of each kind, and how many are like it."""
    kinds = [
        (layer, bool(config.experts_of(index)), index in config.double_mlp_layers)
        for index, layer in enumerate(config.attention)
    ]
    counts = Counter(kinds)
    return {last: counts[kind] for kind, last in {x: at for at, x in enumerate(kinds)}.items()}
