"""JAX's profiler, for a process that is serving."""

from pathlib import Path

import jax

from slipstream_engine.errors import SetupError, first_line


def start_profile(folder: str) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing each Python call would slow the loop that it shows.
    try:
        # A bad folder should fail now, not at the end.
        Path(folder).mkdir(parents=True, exist_ok=True)
        jax.profiler.start_trace(folder, profiler_options=options)
    except (RuntimeError, OSError) as error:
        raise SetupError(f"cannot start a profile: {first_line(error)}") from error


def stop_profile() -> None:
    try:
        jax.profiler.stop_trace()
    except Exception as error:  # Whatever the export raises, serving must go on.
        raise SetupError(f"cannot finish a profile: {first_line(error)}") from error
