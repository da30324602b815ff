"""Plans for a TPU from any machine. No device is opened, and libtpu is not loaded here."""

import contextlib
import dataclasses
import logging

import jax
import numpy as np

from slipstream_engine.checkpoints.locate import Checkpoint, find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.planning.compiler_process import Job, prove
from slipstream_engine.planning.hardware import HARDWARE, Hardware
from slipstream_engine.planning.layout import (
    check_chip_counts,
    choose_layout,
    layout_of_size,
    replica_sizes,
)
from slipstream_engine.planning.lengths import CHAT
from slipstream_engine.planning.memory import DoesNotFit, step_sizes
from slipstream_engine.planning.priced_layouts import speed_of
from slipstream_engine.planning.records import Layout, LayoutSpeed, Plan

log = logging.getLogger(__name__)


def plan_for_hardware(
    model: str | Checkpoint,
    source: SourceOptions,
    options: EngineOptions,
    hardware: Hardware,
    *,
    compiled: bool,
) -> Plan:
    keep_off_devices()
    checkpoint = find_model(model, source, with_adapter=True) if isinstance(model, str) else model
    config, options = checkpoint.model_config(), checkpoint.resolve(options)
    if storage := checkpoint.storage():
        log.info("%s", storage.describe(config, options.quantization))
    layout = layout_on(config, options, hardware)
    proof = prove(Job(config, options, hardware, layout)) if compiled else None
    return Plan(layout, proof, layout_speeds(config, options, hardware, layout))


def layout_on(config: ModelConfig, options: EngineOptions, hardware: Hardware) -> Layout:
    """The layout that `serve` would choose. If none fits, the error suggests larger hardware."""
    keep_off_devices()
    larger = {
        f"--hardware {host.name}": host.machine
        for host in sorted(HARDWARE, key=lambda host: host.generation != hardware.generation)
        if host.chips * host.memory_bytes > hardware.chips * hardware.memory_bytes
    }
    return choose_layout(config, options, hardware.machine, larger)


def check_options(options: EngineOptions, hardware: Hardware) -> None:
    """Refuses the settings with which no model would start on the hardware."""
    check_chip_counts(options, hardware.machine)
    step_sizes(options, "tpu")
    kernels = select_kernels("tpu", np.dtype(np.float32), options)
    if options.block_size:  # The smallest head allows the most sizes.
        kernels.page_type(1, 2, options.block_size, int8=options.kv_cache_dtype == "int8")


def layout_speeds(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, chosen: Layout
) -> tuple[LayoutSpeed, ...]:
    """Projects the chosen layout and every other that fits, if need be with a shorter context."""
    if config.pooling:  # The projection is of generating, which such a model never does.
        return ()
    context = min(2 * CHAT.longest, chosen.memory.limits.max_model_len)
    free = dataclasses.replace(options, tensor_parallel_size=None, data_parallel_size=None)
    layouts = {}
    for size in replica_sizes(config, hardware.machine):
        with contextlib.suppress(SetupError):
            layout = _shortened_to_fit(config, free, hardware, size)
            if layout.memory.limits.max_model_len >= context:
                layouts[size, layout.replicas] = layout
    layouts[chosen.tensor_parallel_size, chosen.replicas] = chosen
    return tuple(
        speed_of(config, options, hardware.generation, layouts[key], context)
        for key in sorted(layouts)
    )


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


def keep_off_devices() -> None:
    jax.config.update("jax_platforms", "cpu")
