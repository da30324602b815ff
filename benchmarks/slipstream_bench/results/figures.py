"""Computes a run's figures from its answers."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slipstream_bench.load.generator import Answer, LoadRun, Target
from slipstream_bench.load.workload import Workload
from slipstream_bench.results import doubts
from slipstream_bench.results.pace import Pace, pace_doubts
from slipstream_bench.results.records import LoadResult, public_name, public_workload

_LATE_SHARE = 0.1  # Sending may take this share of the time to first token without a doubt.


def summarize(
    run: LoadRun, target: Target, workload: Workload, price_per_chip_hour: float | None = None
) -> LoadResult:
    """Failed requests add to the duration, and to nothing else."""
    answers = run.answers
    inputs = total(x.usage.prompt_tokens or x.sent_tokens for x in answers)
    outputs = sum(answer.usage.output_tokens for answer in answers)
    tokens = None if inputs is None else inputs + outputs
    good = sum(_is_good(answer, workload) for answer in answers) if workload.goodput else None
    streamed = [x for x in answers if x.usage.output_tokens > x.choices and not _came_whole(x)]

    def rate(count: int) -> float:
        return count / run.duration if run.duration else 0.0

    def per_chip(count: int | None) -> float | None:
        return rate(count) / run.chips if run.chips and count is not None else None

    def cost(count: int | None) -> float | None:
        return cost_of_a_million(count, run.duration, run.chips, price_per_chip_hour)

    result = LoadResult(
        label=target.label or run.served.owner,
        model_id=public_name(run.served.model_id),
        chips=run.chips,
        protocol=target.protocol,
        server=run.served.facts | target.facts,
        workload=public_workload(workload),
        dataset_sha256=run.dataset_sha256,
        prompts_sha256=run.prompts_sha256,
        skipped_prompts=run.skipped_prompts,
        partial=run.cut_short,
        cut_short=run.cut_short,
        duration=run.duration,
        completed=len(answers),
        failed=len(run.failures),
        failures=dict(Counter(failure.kind for failure in run.failures)),
        **_endings(answers, workload),
        speculation=run.speculation,
        total_input_tokens=inputs,
        total_cached_tokens=total(answer.usage.cached_tokens for answer in answers),
        total_output_tokens=outputs,
        total_events=sum(len(answer.gaps) + answer.choices for answer in answers),
        request_throughput=rate(len(answers)),
        output_throughput=rate(outputs),
        total_token_throughput=None if tokens is None else rate(tokens),
        output_throughput_per_chip=per_chip(outputs),
        total_token_throughput_per_chip=per_chip(tokens),
        good_requests=good,
        request_goodput=None if good is None else rate(good),
        price_per_chip_hour=price_per_chip_hour,
        cost_per_million_output_tokens=cost(outputs),
        cost_per_million_tokens=cost(tokens),
        **latency_figures("ttft", [answer.first_token for answer in answers]),
        **latency_figures("tpot", [_per_token(answer) for answer in streamed]),
        **latency_figures("itl", np.concatenate([[], *(answer.gaps for answer in answers)])),
        **latency_figures("e2el", [answer.last_token for answer in answers]),
        peak_memory_bytes=run.peak_memory_bytes,
        front_end_cpu_seconds=run.front_end_cpu_seconds,
        generator_cpu_share=run.generator_cpu_share,
        generator_lag_ms=1000 * run.generator_lag,
    )
    return doubts.with_doubts(result, run.doubts | dict(_doubts(run, result)))


def cost_of_a_million(
    tokens: int | None, seconds: float, chips: int | None, price_per_chip_hour: float | None
) -> float | None:
    if price_per_chip_hour is None or not (tokens and chips):
        return None
    return price_per_chip_hour * chips * seconds / 3600 * 1e6 / tokens


def total(counts: Iterable[int | None]) -> int | None:
    """Returns None if any count is unknown."""
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _endings(answers: list[Answer], workload: Workload) -> dict[str, Any]:
    excesses = [answer.usage.output_tokens - answer.asked_tokens for answer in answers]
    if workload.ignore_eos:
        return {"wrong_length": sum(map(bool, excesses))}
    cut = excesses.count(0) if workload.n == 1 else sum(answer.cut_choices for answer in answers)
    digests = sorted(answer.text_digest for answer in answers)
    return {
        "wrong_length": sum(excess > 0 for excess in excesses),
        "cut_answers": cut,
        "answers_sha256": hashlib.sha256(b"".join(digests)).hexdigest(),
    }


def _doubts(run: LoadRun, result: LoadResult) -> Iterator[tuple[str, str]]:
    """Yields the doubts that cannot be derived from the result's totals."""
    answers = run.answers
    yield from doubts.cache_doubt(result, sum(x.usage.cached_tokens or 0 for x in answers)).items()
    if not run.cut_short:
        paces = (Pace(x.due, x.first_token, _per_token(x), _length(x)) for x in answers)
        yield from pace_doubts(
            result.workload, run.chats, run.last_due, run.duration, paces
        ).items()
    if result.total_input_tokens is None:
        yield doubts.UNVERIFIED, "the server does not count prompts, and may have cut long ones"
    elif any(not x.usage.prompt_tokens for x in answers):
        yield doubts.UNVERIFIED, doubts.UNVERIFIED_TEXT
    if cut := sum(0 < (x.usage.prompt_tokens or 0) < x.least_tokens for x in answers):
        yield doubts.CUT_PROMPTS, f"the server counted fewer tokens than were sent in {cut} prompts"
    if whole := sum(map(_came_whole, answers)):
        yield "not streamed", f"{whole} answers came in one chunk, so they have no time per token"
    late_ms = 1000 * run.send_delay / max(1, len(answers) + len(run.failures))
    if answers and late_ms > max(doubts.LEAST_LAG_MS, _LATE_SHARE * (result.mean_ttft_ms or 0)):
        yield (
            "late requests",
            f"the generator sent requests {late_ms:.0f} ms late on average, which counts towards "
            "the time to first token",
        )


def _came_whole(answer: Answer) -> bool:
    if answer.choices > 1:
        return answer.usage.output_tokens > answer.choices and not len(answer.gaps)
    return answer.usage.output_tokens > 1 and answer.first_token == answer.last_token


def _length(answer: Answer) -> int:
    """Of its mean choice."""
    return answer.usage.output_tokens // answer.choices


def _per_token(answer: Answer) -> float:
    later_tokens = max(1, answer.usage.output_tokens - answer.choices)
    if _came_whole(answer):  # This is an upper bound, which is enough to check a goodput limit.
        return answer.last_token * answer.choices / later_tokens
    if answer.choices > 1:  # They stream side by side, and may start and end at different times.
        return float(answer.gaps.sum()) / later_tokens
    return (answer.last_token - answer.first_token) / later_tokens


def _is_good(answer: Answer, workload: Workload) -> bool:
    seconds = {"ttft": answer.first_token, "tpot": _per_token(answer), "e2el": answer.last_token}
    return all(1000 * seconds[name] <= limit for name, limit in workload.goodput.items())


def latency_figures(name: str, seconds: ArrayLike) -> dict[str, Any]:
    times = 1000 * np.asarray(seconds)
    if not times.size:
        return {}
    figures = [times.mean(), *np.percentile(times, [50, 90, 99])]
    kinds = ("mean", "median", "p90", "p99")
    return {f"{kind}_{name}_ms": float(x) for kind, x in zip(kinds, figures, strict=True)}
