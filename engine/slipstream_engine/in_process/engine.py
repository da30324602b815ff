"""Loads replicas on the caller's devices, and changes or frees what they hold."""

import dataclasses
import functools
import gc
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.in_process import updates
from slipstream_engine.in_process.on_device import DeviceWriter
from slipstream_engine.in_process.on_host import HostWriter
from slipstream_engine.kernels.cpu.ops import CpuKernels
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import IN_PROCESS_MEMORY_SHARE, EngineOptions, SourceOptions
from slipstream_engine.planning.layout import choose_layout, widest_split
from slipstream_engine.planning.records import Layout
from slipstream_engine.platform import devices, host
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.sizes import format_bytes
from slipstream_engine.startup.load import load_on_mesh, machine_of
from slipstream_engine.weights import sharding

log = logging.getLogger(__name__)


class InProcessEngine:
    """No step may run during `apply`, `sleep`, `wake_up` or `close`."""

    def __init__(
        self, model: Checkpoint, source: SourceOptions, options: EngineOptions, given: Any
    ) -> None:
        self._checkpoint, self._source = model, source
        config, options = model.model_config(), model.resolve(options)
        groups = _replicas(config, options, _listed(given))
        self.executors = [_load(model, config, options, group) for group in groups]
        self._model = self.executors[0].model
        self.unwritten: frozenset[str] = frozenset()  # A failed update left these in doubt.

    def check(self, weights: Any) -> updates.Update:
        """Raises TypeError or ValueError for weights that `apply` could not take."""
        config, quantization = self._model.config, self._model.quantization
        if isinstance(weights, Mapping):
            return updates.from_arrays(config, weights, self._writer.fetch)
        if not isinstance(weights, str | os.PathLike):
            raise TypeError(
                "the weights must be a mapping from Hugging Face's tensor names to arrays, "
                f"or a checkpoint's path, not a {type(weights).__name__}"
            )
        try:
            served = self._checkpoint
            return updates.from_checkpoint(weights, served, self._source, config, quantization)
        except SetupError as error:
            raise ValueError(str(error)) from None

    def apply(self, update: updates.Update) -> None:
        self.unwritten |= update.names
        self._writer.write(update.read())
        self.unwritten -= update.names

    def sleep(self) -> None:
        for executor in self.executors:
            executor.sleep()
        host.trim_heap()

    def wake_up(self) -> None:
        try:
            for executor in self.executors:
                executor.wake_up()
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX has both for no memory.
            self.sleep()
            size = format_bytes(self.executors[0].info.cache_bytes // self._model.mesh.size)
            raise SetupError(f"the cache cannot have its {size} a device back: {error}") from error

    def close(self) -> None:
        """Frees the memory even if something still refers to an executor."""
        for executor in self.executors:
            executor.close()
        vars(self).pop("_writer", None)
        gc.collect()  # JAX lets go of the host's arrays only in a collection.
        host.trim_heap()

    @functools.cached_property
    def _writer(self) -> HostWriter | DeviceWriter:
        is_packed = isinstance(self._model.kernels, CpuKernels)
        return HostWriter(self.executors) if is_packed else DeviceWriter(self.executors)


def _listed(given: Any) -> list[Any]:
    found = list(np.ravel(np.array(given.devices if isinstance(given, Mesh) else given, object)))
    if not found or not all(isinstance(each, jax.Device) for each in found):
        raise TypeError(f"devices must be JAX's, as from jax.devices(), not {given!r:.60}")
    if len(set(found)) < len(found):
        raise ValueError("devices has the same device twice")
    if len({each.platform for each in found}) > 1:
        raise ValueError("devices must all be of one platform")
    if any(each.process_index != jax.process_index(each.client) for each in found):
        raise ValueError("devices has another host's; give each host's LLM jax.local_devices()")
    return found


def _replicas(config: ModelConfig, options: EngineOptions, found: list[Any]) -> list[list[Any]]:
    """The widest split leaves the trainer the most of each device's memory."""
    asked = options.data_parallel_size
    size = options.tensor_parallel_size or widest_split(config, max(1, len(found) // (asked or 1)))
    sharding.check_shard_count(config, size)
    # A CPU's devices share its cores, so more replicas there would only take more memory.
    count = asked or (1 if found[0].platform == "cpu" else max(1, len(found) // size))
    shape = Layout.shape(count, size)
    if count * size > len(found):
        raise ValueError(f"{shape} needs {count * size} devices, and devices has {len(found)}")
    log.info("Layout: %s, on %d of the %d devices", shape, count * size, len(found))
    return [found[index * size : (index + 1) * size] for index in range(count)]


def _load(
    model: Checkpoint, config: ModelConfig, options: EngineOptions, found: Sequence[Any]
) -> JaxExecutor:
    default = 1 if options.kv_cache_memory_bytes else IN_PROCESS_MEMORY_SHARE
    share = options.gpu_memory_utilization or default
    machine = machine_of(found[0].platform, found)
    allowed, free = int(share * devices.total_memory(found)), machine.free_bytes
    machine = dataclasses.replace(machine, free_bytes=min(allowed, free))
    options = dataclasses.replace(
        options, tensor_parallel_size=len(found), data_parallel_size=1, gpu_memory_utilization=None
    )
    try:
        memory = choose_layout(config, options, machine).memory
    except SetupError as error:
        limit = f"gpu_memory_utilization={share:g} allows {format_bytes(allowed)} a device"
        raise SetupError(f"{error} ({limit}, and {format_bytes(free)} is free)") from error
    try:
        mesh = devices.mesh_of(found)
    except (AssertionError, NotImplementedError, ValueError):
        # JAX raises one of these for chips that form no rectangle, which then keep their order.
        mesh = Mesh(np.array(found), (devices.AXIS,))
    return load_on_mesh(model, config, options, mesh, machine, memory)
