"""The one place where the server reaches JAX.

The imports are late, so that --help and a wrong flag do not wait for it.
"""

import gc

from slipstream_engine.contract import Executor
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import Layout, Machine, Proof


def open_executor(model: str, options: EngineOptions) -> Executor:
    from slipstream_engine.executor import load_executor

    executor = load_executor(model, options)
    gc.freeze()  # Or each full collection would walk all that start-up made, stalling every stream.
    return executor


def lay_out(config: ModelConfig, options: EngineOptions, machine: Machine) -> Layout:
    """From shapes alone, so no back end starts."""
    from slipstream_engine.planning.layout import choose_layout

    return choose_layout(config, options, machine)


def plan(
    model: str, options: EngineOptions, hardware: Hardware, *, compiled: bool
) -> tuple[Layout, Proof | None]:
    from slipstream_engine.planning.plan import plan_for_hardware

    return plan_for_hardware(model, options, hardware, compiled=compiled)
