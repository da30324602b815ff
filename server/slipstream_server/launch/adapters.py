"""Checks LoRA's flags and finds a server's first adapters, before any weight loads."""

import functools
import logging
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from slipstream_engine.checkpoints import peft
from slipstream_engine.checkpoints.fetching import fetch_own_adapter
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_server.config.caps import flag_of
from slipstream_server.config.lora_flags import LoraModule
from slipstream_server.config.options import ServerOptions
from slipstream_server.processes.control import ServedAdapter
from slipstream_server.replica.adapters import ReadFiles
from slipstream_server.service.adapter_places import allowed_folders
from slipstream_server.service.adapters import find_served

log = logging.getLogger(__name__)

_VLLM_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_READERS = 4


class FirstAdapters(NamedTuple):
    served: list[ServedAdapter]
    read_files: ReadFiles | None  # For the replicas. It is None while LoRA is off.


def check_lora_flags(model: str, engine: EngineOptions, options: ServerOptions) -> None:
    """It looks at the flags alone, and so not at files, variables or the API key."""
    for name in ("lora_modules", "allowed_lora_paths"):
        if getattr(options, name) and not engine.enable_lora:
            raise SetupError(f"{flag_of(name)} needs --enable-lora")
    if engine.enable_lora and (options.max_cpu_loras or engine.max_loras) < engine.max_loras:
        raise SetupError(
            f"--max-cpu-loras {options.max_cpu_loras} is below --max-loras {engine.max_loras}, "
            "and host memory must hold at least as many adapters as the device"
        )
    if (count := len(options.lora_modules)) > options.max_lora_modules:
        raise SetupError(
            f"--lora-modules has {count} adapters, and --max-lora-modules is "
            f"{options.max_lora_modules}"
        )
    for name, uses in Counter(module.name for module in options.lora_modules).items():
        if name in options.model_names(model):
            raise SetupError(f"--lora-modules: {name} is the base model's name; choose another")
        if uses > 1:
            raise SetupError(f"--lora-modules has {uses} adapters named {name}")


def check_run_time_loading(options: ServerOptions) -> None:
    """vLLM's switch alone would let any client have any path read, so it can only forbid."""
    switch = os.environ.get(_VLLM_SWITCH, "").strip().lower()
    if not options.allowed_lora_paths:
        if switch in ("1", "true"):
            log.warning(
                "%s is set, but loading at run time stays off without --allowed-lora-paths",
                _VLLM_SWITCH,
            )
        return
    if switch not in ("", "1", "true"):
        raise SetupError(f"{_VLLM_SWITCH} forbids what --allowed-lora-paths allows; remove one")
    if not options.api_key:
        raise SetupError(
            "--allowed-lora-paths lets clients change what is served, so it needs an API key; "
            "set SLIPSTREAM_API_KEY"
        )
    for folder in allowed_folders(options.allowed_lora_paths):
        if not os.path.isdir(folder):
            raise SetupError(f"--allowed-lora-paths: there is no folder {folder}")


def first_adapters(
    base: Checkpoint, engine: EngineOptions, options: ServerOptions
) -> FirstAdapters:
    check_lora_flags(base.name, engine, options)
    usual = (EngineOptions.max_loras, EngineOptions.max_lora_rank, None)
    sizes = (engine.max_loras, engine.max_lora_rank, options.max_cpu_loras)
    if not engine.enable_lora and sizes != usual:
        log.warning("--max-loras, --max-lora-rank and --max-cpu-loras need --enable-lora")
    if not (engine.enable_lora or base.adapter_rank):
        return FirstAdapters([], None)
    name, *other_names = options.model_names(base.name)
    rank = base.resolve(engine).max_lora_rank

    def find(module: LoraModule) -> ServedAdapter:
        if module.base_model_name not in (None, name, *other_names, base.name):
            log.warning(
                "The adapter %s is served on %s, although its base_model_name is %s",
                module.name,
                name,
                module.base_model_name,
            )
        try:
            return find_served(module.name, module.path, base, rank)
        except SetupError as error:
            raise SetupError(f"--lora-modules {module.name}: {error}") from error

    served = []
    if base.adapter_rank:
        served.append(find_served(name, fetch_own_adapter(base), base, rank))
        log.info("%s holds a LoRA adapter beside its weights, and answers with it", base.name)
    with ThreadPoolExecutor(_READERS) as pool:
        served += pool.map(find, options.lora_modules)
    return FirstAdapters(served, functools.partial(peft.read_adapter, config=base.model_config()))
