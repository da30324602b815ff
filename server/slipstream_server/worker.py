"""The one place where the server reaches JAX: it opens an executor, plans and converts.

The imports are late, so that --help and a wrong flag do not wait for it.
"""

import contextlib
import gc
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from slipstream_engine.contract import Executor
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions, HostOptions, SourceOptions
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import Layout, Plan, TargetMachine

if TYPE_CHECKING:
    from slipstream_engine.checkpoints.locate import Checkpoint
    from slipstream_engine.in_process.engine import InProcessEngine as InProcessEngine

# JAX would say this in every process that imports it. The supervisor says it once.
warnings.filterwarnings("ignore", "Transparent hugepages are not enabled")


def import_engine() -> None:
    """For a replica's process to call while it waits to be told its model."""
    with _rarely_collecting():
        import slipstream_engine.startup.load  # noqa: F401


@contextlib.contextmanager
def _rarely_collecting() -> Iterator[None]:
    """Importing and tracing make many objects that last, which each collection would walk."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@_rarely_collecting()
def open_executor(
    model: "Checkpoint",
    options: EngineOptions,
    select_programs: Callable[[list[Any]], list[Any]] = list,
) -> Executor:
    from slipstream_engine.platform import trace_cache
    from slipstream_engine.startup.load import load_executor

    model.identity.check()  # A changed config could otherwise cause some other error first.
    trace_cache.enable()
    executor = load_executor(model, options, select_programs=select_programs)
    gc.freeze()  # Each full collection would otherwise walk all that start-up made.
    return executor


@_rarely_collecting()
def open_part(
    model: "Checkpoint", options: EngineOptions, hosts: HostOptions
) -> tuple[Executor, Mapping[str, str]]:
    """Returns this host's executor, and the facts that must be the same on the other hosts."""
    from slipstream_engine.startup.load import load_executor

    with open(os.devnull, "w") as nowhere:  # The CPU's collectives announce each connection.
        os.dup2(nowhere.fileno(), 1)
    model.identity.check()
    executor = load_executor(model, options, hosts)
    gc.freeze()
    # Hosts may keep the same files under different paths.
    by_file = {x.removeprefix(model.weights): crc for x, crc in model.identity.weights.items()}
    return executor, {
        **{f"the weights in MODEL{x}": f"checksum {crc:08x}" for x, crc in by_file.items()},
        "--rope-order": model.rope_order,
        "the device": executor.info.device,
        "the kernels": executor.info.kernels,
        "the memory plan": str(executor.limits),
    }


def open_in_process(
    model: "Checkpoint", source: SourceOptions, options: EngineOptions, devices: Any
) -> "InProcessEngine":
    from slipstream_engine.in_process.engine import InProcessEngine

    return InProcessEngine(model, source, options, devices)


def default_jax_settings() -> contextlib.AbstractContextManager[None]:
    from slipstream_engine.platform.jax_settings import default_settings

    return default_settings()


def profile(folder: str | None) -> None:
    from slipstream_engine.platform.profiling import start_profile, stop_profile

    start_profile(folder) if folder else stop_profile()


def lay_out(config: ModelConfig, options: EngineOptions, machine: TargetMachine) -> Layout:
    """It works from shapes alone, so no JAX back end starts."""
    from slipstream_engine.planning.layout import choose_layout

    return choose_layout(config, options, machine)


def widest_split(config: ModelConfig, chips: int) -> int:
    from slipstream_engine.planning import layout

    return layout.widest_split(config, chips)


def plan(
    model: "str | Checkpoint",
    source: SourceOptions,
    options: EngineOptions,
    hardware: Hardware,
    *,
    compiled: bool,
) -> Plan:
    from slipstream_engine.planning.plan import plan_for_hardware

    return plan_for_hardware(model, source, options, hardware, compiled=compiled)


def check_options(options: EngineOptions, hardware: Hardware) -> None:
    from slipstream_engine.planning.plan import check_options

    check_options(options, hardware)


def convert(
    model: "Checkpoint",
    options: EngineOptions,
    small_files: Mapping[str, bytes],
    out: str,
    *,
    overwrite: bool,
) -> int:
    from slipstream_engine.checkpoints.writing import write_converted

    return write_converted(model, options, small_files, out, overwrite=overwrite)
