"""A sweep's points, and its verdict."""

from collections.abc import Sequence

from slipstream_bench.measures.sweep import Sweep, gives_verdict
from slipstream_bench.reports.caveats import doubt_names, doubt_notes
from slipstream_bench.reports.tables import Table, known, number
from slipstream_bench.results.records import LoadResult


def sweep_report(plan: Sweep, results: Sequence[LoadResult]) -> str:
    """The results must be sorted by load."""
    parts = [
        _table(results).markdown(aligned=True),
        *doubt_notes(results, lambda x: f"at {plan.load_of(x):g}"),
    ]
    if results[0].workload.goodput:
        parts.append(_verdict(plan, results))
    return "\n\n".join(parts)


def _table(results: Sequence[LoadResult]) -> Table:
    return Table(
        {
            "Clients": x.workload.max_concurrency,
            "Sent a second": x.workload.request_rate and f"{x.workload.request_rate:g}",
            "Answered a second": number(x.request_throughput),
            "Requests": f"{x.completed}" + " (partial)" * x.cut_short,
            "Failed": x.failed,
            "Cached tokens": known(x.total_cached_tokens),
            "Output tokens/s": number(x.output_throughput),
            "Per chip": number(x.output_throughput_per_chip),
            "First token, ms: median": number(x.median_ttft_ms),
            "p99": number(x.p99_ttft_ms),
            "Per token, ms: median": number(x.median_tpot_ms),
            "p99 ": number(x.p99_tpot_ms),
            "Within the limits": x.good_requests,
            "Cost of a million output tokens": (y := x.cost_per_million_output_tokens)
            and f"{y:.4g}",
            "Doubts": doubt_names([x]),
        }
        for x in results
    )


def _verdict(plan: Sweep, results: Sequence[LoadResult]) -> str:
    passed, failed = plan.bounds(results)
    broken = next((x for x in results if not gives_verdict(x)), None)
    is_open = not failed and (broken or results[0].partial)
    sentences = []
    if passed:
        load = f"{plan.load_of(passed):g}"
        if is_open:
            finding = f"A {plan.over} of {load} keeps within the limits"
        else:
            finding = f"The highest {plan.over} within the limits is {load}"
        sentences.append(
            f"{finding}, at {number(passed.output_throughput)} output tokens/s and "
            f"{number(passed.request_throughput)} answers a second."
        )
    if failed and passed:
        sentences.append(f"{plan.load_of(failed):g} is not.")
    elif failed:
        sentences.append(f"The lowest {plan.over}, {plan.load_of(failed):g}, is beyond the limits.")
    elif broken:
        cause = "it was interrupted" if broken.cut_short else "requests failed, and not as refusals"
        if broken.wrong_length and not (broken.cut_short or broken.failed):
            cause = "answers had the wrong lengths"
        sentences.append(f"There is no verdict from {plan.load_of(broken):g} on, where {cause}.")
    elif is_open:
        sentences.append("The sweep ended early, so there is no verdict on higher loads.")
    else:
        sentences.append("Nothing higher was tried.")
    if names := doubt_names(filter(None, (passed, failed))):
        sentences.append(f"That rests on runs with doubts: {names}.")
    return " ".join(sentences)
