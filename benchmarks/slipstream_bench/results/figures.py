"""From a run's answers to its figures."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slipstream_bench.load.generator import Answer, Run, Target
from slipstream_bench.load.workload import Workload
from slipstream_bench.results.records import LoadResult, public_name, public_workload


def summarize(
    run: Run, target: Target, workload: Workload, price_per_chip_hour: float | None = None
) -> LoadResult:
    """Failed requests add to the duration, and to nothing else."""
    answers = run.answers
    inputs = sum(answer.usage.prompt_tokens for answer in answers)
    outputs = sum(answer.usage.output_tokens for answer in answers)
    good = sum(_is_good(answer, workload) for answer in answers) if workload.goodput else None

    def rate(count: int) -> float:
        return count / run.duration if run.duration else 0.0

    def cost(tokens: int) -> float | None:
        if price_per_chip_hour is None or not tokens:
            return None
        return price_per_chip_hour * run.chips * run.duration / 3600 * 1e6 / tokens

    return LoadResult(
        label=target.label or run.served.owner,
        model_id=public_name(run.served.model_id),
        chips=run.chips,
        server=run.served.facts | target.facts,
        workload=public_workload(workload),
        dataset_sha256=workload.dataset and _digest(workload.dataset),
        partial=run.cut_short,
        cut_short=run.cut_short,
        duration=run.duration,
        completed=len(answers),
        failed=len(run.failures),
        failures=dict(Counter(failure.kind for failure in run.failures)),
        wrong_length=sum(each.usage.output_tokens != each.asked_tokens for each in answers),
        total_input_tokens=inputs,
        total_cached_tokens=sum(answer.usage.cached_tokens for answer in answers),
        total_output_tokens=outputs,
        total_events=sum(len(answer.gaps) + 1 for answer in answers),
        request_throughput=rate(len(answers)),
        output_throughput=rate(outputs),
        total_token_throughput=rate(inputs + outputs),
        output_throughput_per_chip=rate(outputs) / run.chips,
        total_token_throughput_per_chip=rate(inputs + outputs) / run.chips,
        good_requests=good,
        request_goodput=None if good is None else rate(good),
        price_per_chip_hour=price_per_chip_hour,
        cost_per_million_output_tokens=cost(outputs),
        cost_per_million_tokens=cost(inputs + outputs),
        **_spread("ttft", [answer.first_token for answer in answers]),
        **_spread("tpot", [_per_token(x) for x in answers if x.usage.output_tokens > 1]),
        **_spread("itl", np.concatenate([[], *(answer.gaps for answer in answers)])),
        **_spread("e2el", [answer.last_token for answer in answers]),
        peak_memory_bytes=run.peak_memory_bytes,
        front_end_cpu_seconds=run.front_end_cpu_seconds,
        generator_cpu_share=run.generator_cpu_share,
        generator_lag_ms=1000 * run.generator_lag,
    )


def _per_token(answer: Answer) -> float:
    return (answer.last_token - answer.first_token) / max(1, answer.usage.output_tokens - 1)


def _is_good(answer: Answer, workload: Workload) -> bool:
    seconds = {"ttft": answer.first_token, "tpot": _per_token(answer), "e2el": answer.last_token}
    return all(1000 * seconds[name] <= limit for name, limit in workload.goodput.items())


def _spread(name: str, seconds: ArrayLike) -> dict[str, Any]:
    times = 1000 * np.asarray(seconds)
    if not times.size:
        return {}
    figures = [times.mean(), *np.percentile(times, [50, 90, 99])]
    kinds = ("mean", "median", "p90", "p99")
    return {f"{kind}_{name}_ms": float(x) for kind, x in zip(kinds, figures, strict=True)}


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
