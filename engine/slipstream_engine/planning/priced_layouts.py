"""Every layout of a model that fits a TPU host or slice, each with its cost model."""

import contextlib
import dataclasses

from jax.sharding import AbstractMesh

from slipstream_engine import sharding
from slipstream_engine.devices import AXIS
from slipstream_engine.model import make_model
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.chip_work import chip_work
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.hardware import CHIP_BOUNDS, Hardware
from slipstream_engine.planning.layout import layout_of_size
from slipstream_engine.planning.memory import DoesNotFit
from slipstream_engine.planning.records import Layout


def cost_model_of(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, layout: Layout
) -> CostModel:
    mesh = AbstractMesh((layout.tensor_parallel_size,), (AXIS,))
    model = make_model(config, mesh, "tpu", options)
    return CostModel(chip_work(model, layout.memory.limits), hardware.generation)


def fitting_layouts(
    config: ModelConfig, options: EngineOptions, hardware: Hardware
) -> list[Layout]:
    """One for each tensor-parallel size that uses all the chips, whatever sizes the options name.
    A layout whose cache cannot hold the context that was asked for has a shorter one."""
    sizes = {*CHIP_BOUNDS, hardware.chips} if hardware.hosts == 1 else {hardware.chips}
    free = dataclasses.replace(options, tensor_parallel_size=None, data_parallel_size=None)
    found = []
    for size in sharding.shard_counts(config):
        if size in sizes and size <= hardware.chips:
            with contextlib.suppress(DoesNotFit):
                found.append(_shortened_to_fit(config, free, hardware, size))
    return found


def _shortened_to_fit(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, size: int
) -> Layout:
    reason = "as --tensor-parallel-size asks"
    try:
        return layout_of_size(config, options, hardware.machine, size, reason)
    except DoesNotFit as error:
        if not error.context:
            raise
        shorter = dataclasses.replace(options, max_model_len=error.context)
        return layout_of_size(config, shorter, hardware.machine, size, reason)
