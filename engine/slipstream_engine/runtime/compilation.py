"""Compiles programs side by side, and turns JAX's errors into ones that start-up can act on."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from slipstream_engine.contract import Limits
from slipstream_engine.errors import KernelFault, OutOfMemory, SetupError, first_line
from slipstream_engine.platform import host, trace_cache
from slipstream_engine.platform.progress import StageKind, enter_stage, with_progress
from slipstream_engine.runtime.programs import Program, lower_program
from slipstream_engine.weights.model import Model

_MAX_COMPILES_AT_ONCE = 8  # Each compile takes host memory.
# JAX has no exception class for out of memory. A kernel that overflows vector or scalar memory gets
# the same status.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)
_SMALL_MEMORIES = re.compile(r"vmem|smem|sflag", re.IGNORECASE)


def compile_programs(
    model: Model, limits: Limits, wanted: list[Program]
) -> dict[Program, Compiled]:
    # A CPU's samplers compile slowest. If they came last, a core would be idle at the end.
    order = wanted[::-1] if model.platform == "cpu" else wanted
    jobs = [functools.partial(_compile, model, limits, program) for program in order]
    with as_program_errors(model, running=False):
        compiled = _run_all(jobs, "Compiling programs", "run_programs")
    return {program: compiled[order.index(program)] for program in wanted}


def _compile(model: Model, limits: Limits, program: Program) -> Compiled:
    """These three values must decide the program, and show all their fields in their reprs."""
    assert isinstance(model.mesh, Mesh)
    return trace_cache.load_or_compile(
        repr((model, limits, program)),
        list(model.mesh.devices.flat),
        lambda: lower_program(model, limits, program).compile(),
    )


def compile_all(
    lowerings: Sequence[Callable[[], Lowered]], description: str, kind: StageKind
) -> list[Compiled]:
    return _run_all([lambda x=x: x().compile() for x in lowerings], description, kind)


def _run_all(
    jobs: Sequence[Callable[[], Compiled]], description: str, kind: StageKind
) -> list[Compiled]:
    enter_stage(description.lower(), kind)  # Enter the stage now, in case the compiler crashes.
    # The compiler releases the GIL, and leaves cores idle for much of each program.
    pool = ThreadPoolExecutor(min(host.usable_cores(), _MAX_COMPILES_AT_ONCE))
    try:
        futures = list(map(pool.submit, jobs))
        return [future.result() for future in with_progress(futures, description, kind)]
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def as_program_errors(model: Model, *, running: bool) -> Iterator[None]:
    """Turns what JAX raises, while compiling or while running, into a `ProgramError`.

    Pallas and Mosaic refuse a kernel with errors of many classes, most of them private. So any
    error counts against that kernel, and a try without it shows whether it was to blame.
    """
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        cause, is_pallas = first_line(error), model.kernels.name == "pallas"
        if _OUT_OF_MEMORY.search(cause) and not _SMALL_MEMORIES.search(cause):
            raise OutOfMemory(f"a program cannot get its memory ({cause})", running) from error
        if not (is_pallas or isinstance(error, jax.errors.JaxRuntimeError)):
            raise
        subject = "a program with the Pallas kernel" if is_pallas else "a program"
        failure = "fails to run" if running else "does not compile"
        raise KernelFault(f"{subject} {failure} ({cause})", running) from error
