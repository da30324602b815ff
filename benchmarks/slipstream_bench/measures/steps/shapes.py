"""Turns a grid of sizes into step shapes, and a shape into a step plan."""

import logging
import random

from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import StepShape
from slipstream_engine.contract import Limits, Row, Sampling, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.runtime.static_spans import static_span

log = logging.getLogger(__name__)


def shapes_within(grid: StepGrid, limits: Limits) -> tuple[list[StepShape], dict[str, str]]:
    """Returns the shapes that fit the limits, and a doubt if any does not."""
    fitting, skipped = [], []
    for sizes in grid.sizes:
        if flag := exceeded_limit(shape := StepShape(*sizes), limits):
            skipped.append("{} x {} tokens after {}".format(*sizes))
            log.warning("left out %s: see %s", skipped[-1], flag)
        else:
            fitting.append(shape)
    if not fitting:
        raise SetupError("none of the steps fits the engine's limits")
    doubt = f"these do not fit the engine's limits: {', '.join(skipped)}"
    return fitting, {"skipped steps": doubt} if skipped else {}


def plan_of(shape: StepShape, limits: Limits, sampling: Sampling) -> StepPlan:
    """Gives each sequence its own pages. Otherwise the processor's caches would hide the reads."""
    rng, end = random.Random(0), shape.context + shape.tokens
    prompts = [
        rng.choices(range(limits.vocab_size), k=shape.tokens) for _ in range(shape.sequences)
    ]
    spans = tuple(
        static_span(limits, slot, shape.context, tuple(tokens), end, shape.tokens)
        for slot, tokens in enumerate(prompts)
    )
    rows = (Row((x.slot + 1) * shape.tokens - 1, x.slot, end - 1, sampling) for x in spans)
    return StepPlan(spans, tuple(rows))


def exceeded_limit(shape: StepShape, limits: Limits) -> str | None:
    """Returns the flag of a limit that the step exceeds, if there is one."""
    end = shape.context + shape.tokens
    fits = {
        "--max-num-seqs": shape.sequences <= limits.max_sequences,
        "--max-num-batched-tokens": shape.sequences * shape.tokens <= limits.max_step_tokens
        and shape.sequences <= limits.max_step_rows,
        "--max-model-len": end <= limits.max_model_len,
        "--kv-cache-memory-bytes": all(
            shape.sequences * each <= count
            for each, count in zip(limits.needs(end, shape.tokens), limits.pools, strict=True)
        ),
    }
    return next((flag for flag, fine in fits.items() if not fine), None)
