"""Times single steps of the engine, with no server around it."""

import dataclasses
import functools
import time
from collections.abc import Generator, Iterator, Sequence

from slipstream_bench.common.progress import progress_bar
from slipstream_bench.measures.steps.peaks import peaks_of
from slipstream_bench.measures.steps.roofline import Roofline
from slipstream_bench.measures.steps.shapes import plan_of, sampling_of, shapes_within
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import Peaks, StepResult
from slipstream_bench.targets.engines import Engine, facts_of
from slipstream_bench.targets.subprocess_runner import apart
from slipstream_engine.contract import Executor, Span, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_server import worker


def time_steps(
    engine: Engine, grid: StepGrid, peaks: Peaks | None = None
) -> Generator[StepResult, None, None]:
    """Gives one result. After an interrupt or an error, that holds the rounds that ended."""
    latest = None
    try:
        for latest in apart(functools.partial(timed_rounds, engine, grid, peaks)):  # noqa: B007
            pass
    except (KeyboardInterrupt, SetupError):
        if latest:
            yield latest
        raise
    if latest:
        yield latest


def timed_rounds(engine: Engine, grid: StepGrid, peaks: Peaks | None) -> Iterator[StepResult]:
    """Each round times every shape once, so that a machine's drift falls on all alike."""
    options = dataclasses.replace(engine.options, data_parallel_size=None)
    executor = worker.open_executor(engine.checkpoint, options)
    info, limits = executor.info, executor.limits
    shapes, doubts = shapes_within(grid, limits)
    plans = [plan_of(shape, limits, sampling_of(grid)) for shape in shapes]
    roofline = Roofline(engine.config, info, limits, peaks or peaks_of(info, options.cpu_threads))
    _fill_cache(executor, 1 + max(plan.spans[-1].pages[-1] for plan in plans))
    times: list[Sequence[float]] = []  # By round, and then by shape.
    with progress_bar("Rounds of steps") as progress:
        for plan in plans:
            _seconds(executor, plan)
        for done in range(1, grid.repeats + 1):
            times.append([_seconds(executor, plan) for plan in plans])
            progress(done, grid.repeats)
            yield StepResult(
                label=engine.label,
                model_id=engine.public_name,
                doubts=doubts,
                partial=done < grid.repeats,
                chips=info.chips,
                server=facts_of(info, limits),
                temperature=grid.temperature,
                top_p=grid.top_p,
                repeats=done,
                peaks=roofline.peaks,
                steps=tuple(map(roofline.step, shapes, zip(*times, strict=True))),
            )


def _fill_cache(executor: Executor, pages: int) -> None:
    """Memory that was never written is all one page of zeros to the processor, and reads too
    fast. So one page is computed, and copied to the others."""
    limits = executor.limits
    tokens = range(min(limits.page_size, limits.max_step_tokens, limits.max_model_len))
    span = Span(0, 0, tuple(token % limits.vocab_size for token in tokens), (0,))
    _seconds(executor, StepPlan((span,), (), tuple((0, page) for page in range(1, pages))))


def _seconds(executor: Executor, plan: StepPlan) -> float:
    start = time.perf_counter()
    executor.forward(plan)
    executor.sample(plan).result()
    return time.perf_counter() - start
