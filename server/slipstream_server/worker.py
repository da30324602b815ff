"""The one place where the server reaches JAX.

The imports are late, so that --help and a wrong flag do not wait for it.
"""

from slipstream_engine.contract import Executor
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import Layout, Proof


def open_executor(model: str, options: EngineOptions) -> Executor:
    from slipstream_engine.executor import load_executor

    return load_executor(model, options)


def plan(
    model: str, options: EngineOptions, hardware: Hardware, *, compiled: bool
) -> tuple[Layout, Proof | None]:
    from slipstream_engine.planning.plan import plan_for_hardware

    return plan_for_hardware(model, options, hardware, compiled=compiled)
