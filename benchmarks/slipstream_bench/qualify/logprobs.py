"""The stage that compares a small real model's logprobs with those of transformers."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from slipstream_bench.qualify.few_programs import only_programs_for
from slipstream_bench.qualify.stage import Findings, StageContext, start_checks
from slipstream_bench.recipes.schema import Flags
from slipstream_bench.results.records import Check
from slipstream_bench.targets.engines import EngineSpec, facts_of
from slipstream_engine.contract import Executor, Row, Sampling, StepPlan
from slipstream_engine.runtime.static_spans import static_span
from slipstream_server import worker

_CHUNK, _DECODES = 64, 32
# XLA in bfloat16 on a CPU is off by 0.024 on average and 0.29 at most. A wrong page or mask moves
# a logprob by whole units.
_MEAN_ERROR, _LARGEST_ERROR = 0.1, 1.5


class Reference(msgspec.Struct, frozen=True):
    """What tests/reference/make_reference.py stored, from float32."""

    made_with: str
    model: str
    ids: tuple[int, ...]  # [tokens]
    logprobs: tuple[float, ...]  # [tokens - 1], of each next token


def stored_reference() -> Reference:
    stored = Path(__file__).with_name("logprobs.json").read_bytes()
    return msgspec.json.decode(stored, type=Reference)


def logprobs(reference: Reference, flags: Flags, context: StageContext) -> Findings:
    sizes = {
        "max_model_len": len(reference.ids),
        "max_num_seqs": 1,
        "max_num_batched_tokens": _CHUNK,
        "tensor_parallel_size": 1,
    }
    engine = EngineSpec("", reference.model, flags | sizes)
    programs = only_programs_for(tokens=(1, _CHUNK), rows=(_CHUNK,))
    executor = worker.open_executor(engine.checkpoint, engine.options, programs)
    info = executor.info
    yield Check("engine", "note", f"{info.kernels} kernels on {info.device}, in {info.dtype}")
    yield from start_checks(facts_of(info, executor.limits))
    found, against = list(_scores(executor, reference.ids)), f"against {reference.made_with}"
    for subject, part in (("chunks", np.s_[:-_DECODES]), ("decodes", np.s_[-_DECODES:])):
        yield agreement(subject, found[part], reference.logprobs[part], against)


def agreement(
    subject: str, found: Sequence[float], expected: Sequence[float], against: str
) -> Check:
    errors = np.abs(np.subtract(found, expected))  # [tokens]
    if not np.isfinite(errors).all():
        return Check(subject, "failed", "some logprobs are not finite")
    mean, largest = float(errors.mean()), float(errors.max())
    return Check(
        subject,
        "passed" if mean <= _MEAN_ERROR and largest <= _LARGEST_ERROR else "failed",
        f"{len(errors)} logprobs {against}, which may differ by {_MEAN_ERROR:g} on average "
        f"and {_LARGEST_ERROR:g} at most",
        {"mean error": mean, "largest error": largest},
    )


def _scores(executor: Executor, ids: tuple[int, ...]) -> Iterator[float]:
    """Yields the logprob of each next token: from prefill chunks, and the last few from decodes."""
    count, sampling = len(ids) - 1, Sampling(logprobs=0)
    starts = [*range(0, count - _DECODES, _CHUNK), *range(count - _DECODES, count)]
    for start, end in zip(starts, [*starts[1:], count], strict=True):
        rows = (Row(at - start, 0, at, sampling, ids[at + 1]) for at in range(start, end))
        span = static_span(executor.limits, 0, start, ids[start:end], count, _CHUNK)
        plan = StepPlan((span,), tuple(rows))
        for each in executor.execute(plan).result().logprobs:
            yield each.chosen if each else math.nan
