"""The one place where the server reaches a device."""

from slipstream_engine.contract import Executor
from slipstream_engine.options import EngineOptions


def open_executor(model: str, options: EngineOptions) -> Executor:
    # Imported late: it brings in JAX, which --help and a wrong flag should not wait for.
    from slipstream_engine.executor import load_executor

    return load_executor(model, options)
