"""The steps that a grid stands for, and a plan for each."""

import logging
import random

from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import StepShape
from slipstream_engine.contract import Limits, Row, Sampling, Span, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.sizes import ceil_div

log = logging.getLogger(__name__)


def shapes_within(grid: StepGrid, limits: Limits) -> tuple[list[StepShape], dict[str, str]]:
    """Those that fit, and a doubt if any does not."""
    wanted, fitting = [StepShape(*sizes) for sizes in grid.sizes], []
    for shape in wanted:
        if flag := limit_passed(shape, limits):
            log.warning("left out %d x %d tokens after %d: see %s", *shape.sizes, flag)
        else:
            fitting.append(shape)
    if not fitting:
        raise SetupError("none of the steps fits the engine's limits")
    if not (left_out := [x.sizes for x in wanted if x not in fitting]):
        return fitting, {}
    listed = ", ".join("{} x {} tokens after {}".format(*sizes) for sizes in left_out)
    return fitting, {"skipped steps": f"these do not fit the engine's limits: {listed}"}


def plan_of(shape: StepShape, limits: Limits, sampling: Sampling) -> StepPlan:
    """No two sequences share a page, or the processor's caches would hide the reads."""
    rng, end = random.Random(0), shape.context + shape.tokens
    each = ceil_div(end, limits.page_size)
    spans = tuple(
        Span(
            slot,
            shape.context,
            tuple(rng.choices(range(limits.vocab_size), k=shape.tokens)),
            tuple(range(slot * each, (slot + 1) * each)),
        )
        for slot in range(shape.sequences)
    )
    rows = (Row((x.slot + 1) * shape.tokens - 1, x.slot, end - 1, sampling) for x in spans)
    return StepPlan(spans, tuple(rows))


def sampling_of(grid: StepGrid) -> Sampling:
    return Sampling(temperature=grid.temperature, top_p=grid.top_p)


def limit_passed(shape: StepShape, limits: Limits) -> str | None:
    """The flag of a limit that the step does not fit, if there is one."""
    end = shape.context + shape.tokens
    fits = {
        "--max-num-seqs": shape.sequences <= limits.max_sequences,
        "--max-num-batched-tokens": shape.sequences * shape.tokens <= limits.max_step_tokens
        and shape.sequences <= limits.max_step_rows,
        "--max-model-len": end <= limits.max_model_len,
        "--kv-cache-memory-bytes": shape.sequences * ceil_div(end, limits.page_size)
        <= limits.page_count,
    }
    return next((flag for flag, fine in fits.items() if not fine), None)
