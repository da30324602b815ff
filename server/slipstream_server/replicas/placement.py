"""Gives each replica its own chips or cores, from what the machine shows without opening any."""

import dataclasses
import functools
import logging
import os

from slipstream_engine import host
from slipstream_engine.checkpoints.locate import Checkpoint, fetch_weights
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import CHIP_BOUNDS, MEMORY_BYTES
from slipstream_engine.planning.records import Layout, Machine
from slipstream_server import worker
from slipstream_server.model_text import check_tokenizer
from slipstream_server.replicas.roles import Assignment

log = logging.getLogger(__name__)

_FIRST_TPU_PORT = 8476  # libtpu's default.


def assign_replicas(model: Checkpoint, options: EngineOptions) -> list[Assignment]:
    check_tokenizer(model, options)
    config, options = read_config(model.config), model.settle(options)
    platform = host.choose_platform(options.device)
    replicas, size = options.data_parallel_size or 1, options.tensor_parallel_size or 1
    layout = _tpu_layout(config, options) if platform == "tpu" else None
    if layout:
        replicas, size = layout.replicas, layout.tensor_parallel_size
    log.info("Layout: %s", layout or Layout.shape(replicas, size))
    if not layout and replicas == 1:  # It has the machine to itself, so it can plan for itself.
        opener = functools.partial(worker.open_executor, model, options)
        return [Assignment(open_executor=opener, chips=0 if platform == "cpu" else size)]
    options = dataclasses.replace(options, data_parallel_size=1, tensor_parallel_size=size)
    if platform == "cpu":
        places = _cpu_places(config, options, replicas)
    elif platform == "tpu":
        places = [_Place(options, _tpu_environment(index, size)) for index in range(replicas)]
    else:
        places = [_Place(options, environment) for environment in _gpu_environments(replicas, size)]
    if options.load_format != "dummy":
        fetch_weights(model)
    return [
        Assignment(
            open_executor=functools.partial(worker.open_executor, model, place.options),
            environment=place.environment,
            cpus=place.cpus,
            chips=0 if platform == "cpu" else size,
        )
        for place in places
    ]


@dataclasses.dataclass(frozen=True)
class _Place:
    options: EngineOptions
    environment: dict[str, str]
    cpus: frozenset[int] | None = None


def _tpu_layout(config: ModelConfig, options: EngineOptions) -> Layout | None:
    generation, chips = host.tpu_generations()[0], len(_tpu_chips())
    if generation not in MEMORY_BYTES:
        if (options.data_parallel_size or 1) > 1:
            raise SetupError(f"--data-parallel-size knows v5e and v6e, and this is a {generation}")
        return None
    machine = Machine("tpu", chips, MEMORY_BYTES[generation])
    layout = worker.lay_out(config, options, machine)
    if idle := chips - layout.replicas * layout.tensor_parallel_size:
        log.warning("%d of the %d chips will be idle", idle, chips)
    return layout


def _tpu_chips() -> list[int]:
    """All of them, unless the user's environment names some."""
    count = host.tpu_chip_count()
    if not (named := os.environ.get("TPU_VISIBLE_CHIPS", "").strip()):
        return list(range(count))
    chips = [int(part) if part.strip().isdecimal() else -1 for part in named.split(",")]
    if len(set(chips)) < len(chips) or not all(0 <= chip < count for chip in chips):
        raise SetupError(f"TPU_VISIBLE_CHIPS={named} must list different chips, 0 to {count - 1}")
    return chips


def _tpu_environment(index: int, size: int) -> dict[str, str]:
    if size == host.tpu_chip_count() or size not in CHIP_BOUNDS:
        return {}  # It is the only replica, and libtpu knows the host's shape better than we do.
    chips = _tpu_chips()[index * size : (index + 1) * size]
    port = _FIRST_TPU_PORT + chips[0]
    # Each process is a whole slice of its own, so the replicas never wait for one another.
    return {
        "TPU_VISIBLE_CHIPS": ",".join(map(str, chips)),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": CHIP_BOUNDS[size],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": str(port),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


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


def _cpu_places(config: ModelConfig, options: EngineOptions, replicas: int) -> list[_Place]:
    # Planned here, or each would count the same free memory as its own.
    size = options.tensor_parallel_size or 1
    share = Machine("cpu", size, host.available_memory() // (replicas * size))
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
    return [_Place(options, {}, frozenset().union(*group) or None) for group in groups]
