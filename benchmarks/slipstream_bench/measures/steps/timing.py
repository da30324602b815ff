"""Times single steps of the engine without a server, or prices them for a TPU that is absent."""

import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from slipstream_bench.common.progress import progress_bar
from slipstream_bench.measures.steps.roofline import Roofline, peaks_of
from slipstream_bench.measures.steps.shapes import plan_of, shapes_within
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import COST_MODEL, Peaks, StepShape, StepsResult
from slipstream_bench.targets.engines import EngineSpec, facts_of
from slipstream_bench.targets.subprocess_runner import in_subprocess
from slipstream_engine.contract import Executor, Sampling, StepPlan
from slipstream_engine.planning.expert_load import UNIFORM_ROUTING
from slipstream_engine.planning.hardware import Hardware
from slipstream_server import worker


def price_steps(engine: EngineSpec, grid: StepGrid, hardware: Hardware) -> StepsResult:
    layout, info, costs = engine.planned_on(hardware)
    limits = layout.memory.limits
    roofline = Roofline(engine.config, info, limits, peaks_of(info))
    shapes, doubts = shapes_within(grid, limits)
    prices = ([sum(costs.step(plan_of(x, limits, grid.sampling)).values())] for x in shapes)
    steps = tuple(map(roofline.step, shapes, prices))
    doubts |= costs.unsupported_prices
    return _result(engine, grid, roofline, steps=steps, doubts=doubts, priced_by=COST_MODEL)


def time_steps(
    engine: EngineSpec, grid: StepGrid, peaks: Peaks | None = None
) -> Generator[StepsResult, None, None]:
    """Yields one result. After an interrupt or an error, it holds the rounds that finished."""
    results = []
    try:
        for result in in_subprocess(functools.partial(timed_rounds, engine, grid, peaks)):
            results.append(result)
    finally:
        yield from results[-1:]


def timed_rounds(
    engine: EngineSpec,
    grid: StepGrid,
    peaks: Peaks | None,
    select_programs: Callable[[list[Any]], list[Any]] = list,
) -> Iterator[StepsResult]:
    """Each round times every shape once, so that a machine's drift affects all shapes alike."""
    options = dataclasses.replace(engine.options, data_parallel_size=None)
    executor = worker.open_executor(engine.checkpoint, options, select_programs)
    info, limits = executor.info, executor.limits
    shapes, doubts = shapes_within(grid, limits)
    plans = [plan_of(shape, limits, grid.sampling) for shape in shapes]
    roofline = Roofline(engine.config, info, limits, peaks or peaks_of(info, options.cpu_threads))
    _fill_cache(executor, plans)
    times: list[Sequence[float]] = []  # [rounds, shapes]
    with progress_bar("Rounds of steps") as progress:
        for plan in plans:
            _seconds(executor, plan)
        for done in range(1, grid.repeats + 1):
            times.append([_seconds(executor, plan) for plan in plans])
            progress(done, grid.repeats)
            steps = tuple(map(roofline.step, shapes, zip(*times, strict=True)))
            extent = {"repeats": done, "partial": done < grid.repeats}
            yield _result(engine, grid, roofline, steps=steps, doubts=doubts, **extent)


def _result(engine: EngineSpec, grid: StepGrid, roofline: Roofline, **fields: Any) -> StepsResult:
    facts = facts_of(roofline.info, roofline.limits)
    if experts := engine.config.experts:
        facts |= {"experts": experts.count, "experts_per_token": experts.per_token}
        fields["doubts"] = fields["doubts"] | UNIFORM_ROUTING
    return StepsResult(
        label=engine.label,
        model_id=engine.public_name,
        chips=roofline.info.chips,
        server=facts,
        temperature=grid.temperature,
        top_p=grid.top_p,
        peaks=roofline.peaks,
        **fields,
    )


def _fill_cache(executor: Executor, plans: Sequence[StepPlan]) -> None:
    """The kernel maps unwritten memory to one page of zeros, which reads unrealistically fast.
    This computes the recurrent states and one page of each pool, and copies it to the others."""
    limits, spans = executor.limits, [span for plan in plans for span in plan.spans]
    if limits.state_count:
        starts = StepShape(1 + max(span.slot for span in spans), 1, 0)
        _seconds(executor, plan_of(starts, limits, Sampling())._replace(rows=()))
    end = min(limits.page_size, limits.max_model_len)
    for start in range(0, end, limits.max_step_tokens):
        chunk = StepShape(1, min(limits.max_step_tokens, end - start), start)
        (first,) = plan_of(chunk, limits, Sampling()).spans
        _seconds(executor, StepPlan((first,), ()))
    # A windowed pool's ids are negative. In a shared pool, its first group writes every array.
    sources = {page < 0: page for page in (*first.pages, *first.window_pages[:1])}
    used = {page for span in spans for page in (*span.pages, *span.window_pages)}
    copies = tuple((sources[page < 0], page) for page in sorted(used - {*sources.values()}))
    _seconds(executor, StepPlan((first,), (), copies))


def _seconds(executor: Executor, plan: StepPlan) -> float:
    start = time.perf_counter()
    executor.execute(plan).result()
    return time.perf_counter() - start
