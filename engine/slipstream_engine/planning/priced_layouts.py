"""Every layout of a model that fits a TPU host or slice, and its projected speed in chats."""

import contextlib
import dataclasses
import random

from jax.sharding import AbstractMesh

from slipstream_engine.contract import Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.chip_work import chip_work
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.hardware import CHIP_BOUNDS, Hardware
from slipstream_engine.planning.lengths import lognormal_lengths
from slipstream_engine.planning.memory import DoesNotFit
from slipstream_engine.planning.records import CHAT, Layout, LayoutSpeed
from slipstream_engine.planning.sized_layout import layout_of_size
from slipstream_engine.planning.steady_state import Lengths, SteadyState
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import make_model

_REQUESTS = 400


def cost_model_of(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, layout: Layout
) -> CostModel:
    return _cost_model(config, options, hardware.generation, layout)


def replica_sizes(config: ModelConfig, hardware: Hardware) -> list[int]:
    """The tensor-parallel sizes at which replicas can use all the chips."""
    sizes = {*CHIP_BOUNDS, hardware.chips} if hardware.hosts == 1 else {hardware.chips}
    return [x for x in sharding.shard_counts(config) if x in sizes and x <= hardware.chips]


def layout_speeds(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, chosen: Layout
) -> tuple[LayoutSpeed, ...]:
    """Of the chosen layout, and of each other that fits, if need be with a shorter context."""
    context = min(2 * CHAT.longest, chosen.memory.limits.max_model_len)
    free = dataclasses.replace(options, tensor_parallel_size=None, data_parallel_size=None)
    layouts = {}
    for size in replica_sizes(config, hardware):
        with contextlib.suppress(SetupError):
            layout = _shortened_to_fit(config, free, hardware, size)
            if layout.memory.limits.max_model_len >= context:
                layouts[size, layout.replicas] = layout
    layouts[chosen.tensor_parallel_size, chosen.replicas] = chosen
    return tuple(
        speed_of(config, options, hardware.generation, layouts[key], context)
        for key in sorted(layouts)
    )


def speed_of(
    config: ModelConfig, options: EngineOptions, generation: str, layout: Layout, context: int
) -> LayoutSpeed:
    """In chats that fit `context`, which must be the same for layouts that are compared."""
    costs, limits = _cost_model(config, options, generation, layout), layout.memory.limits
    found = SteadyState(costs, limits, _chats(context), Sampling()).fastest()
    return LayoutSpeed(
        replicas=layout.replicas,
        tensor_parallel_size=layout.tensor_parallel_size,
        max_model_len=limits.max_model_len,
        sequences=round(layout.replicas * found.sequences),
        output_throughput=layout.replicas * found.output_throughput,
        step_ms=1000 * found.step_seconds,
        doubts=costs.unsupported_prices,
    )


def _cost_model(
    config: ModelConfig, options: EngineOptions, generation: str, layout: Layout
) -> CostModel:
    mesh = AbstractMesh((layout.tensor_parallel_size,), (AXIS,))
    model = make_model(config, mesh, "tpu", options)
    return CostModel(chip_work(model, layout.memory.limits), generation)


def _shortened_to_fit(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, size: int
) -> Layout:
    try:
        return layout_of_size(config, options, hardware.machine, size)
    except DoesNotFit as error:
        if not error.context:
            raise
        shorter = dataclasses.replace(options, max_model_len=error.context)
        return layout_of_size(config, shorter, hardware.machine, size)


def _chats(context: int) -> list[Lengths]:
    """In a short context, a prompt and its answer are each cut to half of it."""
    rng, half = random.Random(0), max(1, context // 2)
    prompts, outputs = (
        [min(x, half) for x in lognormal_lengths(_REQUESTS, mean, CHAT.longest, rng)]
        for mean in (CHAT.input_len, CHAT.output_len)
    )
    return list(map(Lengths, prompts, outputs))
