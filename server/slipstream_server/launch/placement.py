"""Gives each replica its own chips or cores, from what the machine shows without opening any."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable

from slipstream_engine.checkpoints.fetching import fetch_weights
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.contract import Executor
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import MEMORY_BYTES
from slipstream_engine.planning.records import Layout, TargetMachine
from slipstream_engine.platform import host
from slipstream_server import worker
from slipstream_server.launch import pinning
from slipstream_server.launch.huge_pages import warn_of_small_pages
from slipstream_server.launch.replicas import Assignment
from slipstream_server.service.draft_vocabulary import check_draft_model
from slipstream_server.service.model_text import check_tokenizer

log = logging.getLogger(__name__)

_UNPIN = (
    "If pinning replicas to their chips is the cause, leave out --tensor-parallel-size and "
    "--data-parallel-size, and the server can fall back to one replica"
)
_RESHAPE = f". Or give a replica's chips another shape in {pinning.BOUNDS}"


def assign_replicas(model: Checkpoint, options: EngineOptions) -> list[Assignment]:
    check_tokenizer(model, options)
    check_draft_model(model, options)
    config, options = model.model_config(), model.resolve(options)
    platform = host.choose_platform(options.device)
    replicas, size = options.data_parallel_size or 1, options.tensor_parallel_size or 1
    if platform == "tpu":
        warn_of_small_pages()
        if (generation := host.tpu_generations()[0]) in MEMORY_BYTES:
            assignments = _tpu_assignments(model, config, options, generation)
            pinning.warn_of_replaced_bounds(assignments[0].environment)
            _fetch_once(model, options)
            return assignments
        if replicas > 1:
            raise SetupError(f"--data-parallel-size knows v5e and v6e, and this is a {generation}")
    log.info("Layout: %s", Layout.shape(replicas, size))
    if replicas == 1:  # It has the machine to itself, so it can plan for itself.
        chips = 0 if platform == "cpu" else size
        return [Assignment(open_executor=_opener(model, options), chips=chips)]
    options = dataclasses.replace(options, data_parallel_size=1, tensor_parallel_size=size)
    if platform == "cpu":
        assignments = _cpu_assignments(model, config, options, replicas)
    else:
        assignments = [
            Assignment(open_executor=_opener(model, options), environment=environment, chips=size)
            for environment in _gpu_environments(replicas, size)
        ]
    _fetch_once(model, options)
    return assignments


def _opener(model: Checkpoint, options: EngineOptions) -> Callable[[], Executor]:
    return functools.partial(worker.open_executor, model, options)


def _fetch_once(model: Checkpoint, options: EngineOptions) -> None:
    if options.load_format != "dummy":
        fetch_weights(model)


def _tpu_assignments(
    model: Checkpoint, config: ModelConfig, options: EngineOptions, generation: str
) -> list[Assignment]:
    chips = pinning.visible_chips()
    machine = TargetMachine("tpu", len(chips), MEMORY_BYTES[generation], generation=generation)
    layout = worker.lay_out(config, options, machine)
    log.info("Layout: %s", layout)
    size = layout.tensor_parallel_size
    is_forced = options.tensor_parallel_size or options.data_parallel_size

    def on(groups: list[list[host.TpuChip]], size: int) -> list[Assignment]:
        own = dataclasses.replace(options, data_parallel_size=1, tensor_parallel_size=size)
        with_xla = _opener(model, dataclasses.replace(own, tpu_kernels="xla"))
        return [
            Assignment(
                open_executor=_opener(model, own),
                open_with_xla=with_xla if options.tpu_kernels == "auto" else None,
                environment=environment,
                cpus=pinning.cpus_near(group),
                chips=size,
            )
            for group, environment in zip(groups, pinning.environments(groups), strict=True)
        ]

    if layout.replicas == 1 and not is_forced:
        return on([chips], size)  # It opens them all even if it uses fewer, to need no pinning.
    if idle := len(chips) - layout.replicas * size:
        log.warning("%d of the %d chips will be idle", idle, len(chips))
    found = on([chips[index * size : (index + 1) * size] for index in range(layout.replicas)], size)
    if is_forced:
        remedy = _UNPIN + _RESHAPE * (size > 1)
        return [dataclasses.replace(x, remedy=remedy * bool(x.environment)) for x in found]
    (fallback,) = on([chips], worker.widest_split(config, len(chips)))
    return [dataclasses.replace(each, fallback=fallback) for each in found]


def _gpu_environments(replicas: int, size: int) -> list[dict[str, str]]:
    # A GPU may be named by its UUID, so these stay text.
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = named.split(",") if named else list(map(str, range(host.gpu_count())))
    if replicas * size > len(gpus):
        raise SetupError(
            f"--data-parallel-size {replicas} needs {replicas * size} GPUs, "
            f"and this machine has {len(gpus)}"
        )
    groups = (gpus[index * size : (index + 1) * size] for index in range(replicas))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(group)} for group in groups]


def _cpu_assignments(
    model: Checkpoint, config: ModelConfig, options: EngineOptions, replicas: int
) -> list[Assignment]:
    # The memory is planned here, or each replica would count the same free memory as its own.
    size = options.tensor_parallel_size or 1
    share = TargetMachine("cpu", size, host.available_memory() // (replicas * size))
    try:
        memory = worker.lay_out(config, options, share).memory
    except SetupError as error:
        raise SetupError(f"for each of {replicas} replicas: {error}") from error
    cores = host.physical_cores()
    each = min(len(cores), host.usable_cores()) // replicas
    if not each:
        log.warning("There are more replicas than cores, so they will slow one another down")
    options = dataclasses.replace(
        options,
        cpu_threads=options.cpu_threads or max(each, 1),
        kv_cache_memory_bytes=memory.cache_bytes,
    )
    # Under a container's quota, more cores are allowed than can be kept busy.
    width = len(cores) // replicas
    groups = (cores[index * width : (index + 1) * width] for index in range(replicas))
    opener = _opener(model, options)
    return [Assignment(open_executor=opener, cpus=frozenset().union(*x) or None) for x in groups]
