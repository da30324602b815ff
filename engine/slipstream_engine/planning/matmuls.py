"""Lists a model's matmuls on one chip, from the types that it is lowered with, and its sums."""

from collections import Counter
from collections.abc import Iterable

import jax

from slipstream_engine.contract import LoraLimits
from slipstream_engine.kernels.interface import Matrix, is_matrix
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.planning.expert_load import ExpertShare
from slipstream_engine.planning.records import ExpertWork, LoraWork, Matmul
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import Model, device_bytes


def matrices_in(weights: object) -> list[Matrix]:
    leaves = jax.tree.leaves(weights, is_matrix)
    return [x for x in leaves if isinstance(x, Matrix)]


def matmul_of(matrix: Matrix) -> Matmul:
    """For a stack of experts, that of each one."""
    size = device_bytes(matrix) // max(matrix.experts, 1)
    return Matmul(matrix.outputs, matrix.inputs, size, matrix.recipe)


def dense_matmuls(model: Model) -> dict[Matmul, int]:
    """Those that every token takes, the routers' among them."""
    weights = model.weight_types()
    multiplied = (weights.layers, weights.per_layer and weights.per_layer.per_layer_projection)
    return _counted(x for x in matrices_in(multiplied) if not x.experts)


def all_reduce_widths(config: ModelConfig) -> list[int]:
    """The numbers that each all-reduce of `forward` sums for a token. Each embedding takes one, and
    each layer two. Gemma 4 normalizes its dense MLP and its experts apart, and so sums both."""
    widths = [config.width, config.layers * config.per_layer_width]
    for layer in range(config.layers):
        widths += config.width, config.width * (1 + ("experts_out_norm" in config.roles(layer)))
    return [width for width in widths if width]


def expert_work(model: Model) -> ExpertWork | None:
    if (experts := model.config.experts) is None:
        return None
    layers = [layer.experts for layer in model.weight_types().layers if layer.experts]
    return ExpertWork(
        ExpertShare(experts.count, experts.per_token, layers[0].expert_down.experts),
        gate_up=_counted(layer.expert_gate_up for layer in layers),
        down=_counted(layer.expert_down for layer in layers),
    )


def lora_work(model: Model, limits: LoraLimits | None) -> LoraWork | None:
    if limits is None:
        return None
    stacks = adapters.slot_types(model, limits, only_one=True)
    layers = [stacks[place.stack] for place in adapters.places(model, limits)]
    return LoraWork(
        slots=limits.slots,
        rank=adapters.highest_rank(model, limits),
        matrices=dict(Counter((x.a.shape[2], x.widths) for layer in layers for x in layer)),
        layer_bytes=tuple(map(device_bytes, layers)),
    )


def _counted(matrices: Iterable[Matrix]) -> dict[Matmul, int]:
    return dict(Counter(map(matmul_of, matrices)))
