"""The layout that has a given tensor-parallel size."""

from jax.sharding import AbstractMesh

from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import CHIP_BOUNDS
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.planning.records import Layout, TargetMachine
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.weights.model import make_model


def layout_of_size(
    config: ModelConfig,
    options: EngineOptions,
    machine: TargetMachine,
    size: int,
    reason: str = "as --tensor-parallel-size asks",
) -> Layout:
    model = make_model(config, AbstractMesh((size,), (AXIS,)), machine.platform, options)
    memory = plan_memory(model, options, machine.free_bytes)
    # A process cannot be pinned to a group of three.
    replicas = options.data_parallel_size or (machine.chips // size if size in CHIP_BOUNDS else 1)
    return Layout(replicas=replicas, tensor_parallel_size=size, reason=reason, memory=memory)
