"""A sweep's points, and its verdict."""

import math
import textwrap
from collections.abc import Sequence

import msgspec

from slipstream_bench.measures.sweep import Sweep, gives_verdict
from slipstream_bench.reports.caveats import doubt_names, doubt_notes
from slipstream_bench.reports.engine_tables import cost_text, latency_cells
from slipstream_bench.reports.tables import Table, escape, known, number
from slipstream_bench.reports.words import model_name, request_text
from slipstream_bench.results.pace import FELL_BEHIND
from slipstream_bench.results.records import LoadResult

_COLUMNS = 100


def sweep_report(plan: Sweep, results: Sequence[LoadResult]) -> str:
    """The results must be sorted by load."""
    first, by_rate = results[0], plan.over == "rate"
    title = f"{model_name(first)} on {first.label}, {request_text(first.workload)}."
    title += " The rate is the one offered, for each second." * by_rate
    title += " A ! marks a point with doubts." * bool(doubt_names(results))
    loads = [
        {"Rate" if by_rate else "Clients": f"{plan.load_of(x):g}" + " !" * bool(doubt_names([x]))}
        for x in results
    ]
    tables = (
        Table(load | cells(x) for load, x in zip(loads, results, strict=True))
        for cells in (_speeds, _counts)
    )
    parts = [
        _wrapped(escape(title)),
        *(table.markdown(aligned=True) for table in tables),
        *map(_wrapped, doubt_notes(results, lambda x: f"at {plan.load_of(x):g}")),
    ]
    if first.workload.goodput:
        parts.append(_wrapped(_verdict(plan, results)))
    return "\n\n".join(parts)


def _wrapped(text: str) -> str:
    def fill(line: str) -> str:
        indent = "  " * line.startswith("- ")
        return textwrap.fill(line, _COLUMNS, subsequent_indent=indent, break_on_hyphens=False)

    return "\n".join(map(fill, text.split("\n")))


def _speeds(x: LoadResult) -> dict[str, object]:
    # The share is rounded down, so that a point that misses its target never shows as on it.
    good = math.floor(1000 * (x.good_requests or 0) / max(1, x.completed + x.failed)) / 10
    return {
        "Answers/s": number(x.request_throughput),
        "Output tokens/s": number(x.output_throughput),
        **latency_cells(msgspec.structs.asdict(x)),
        "In limits": f"{good:g}%" * (x.good_requests is not None),
    }


def _counts(x: LoadResult) -> dict[str, object]:
    return {
        "Answers": x.completed,
        "Failed": x.failed,
        "Cached tokens": known(x.total_cached_tokens),
        "Tokens/s per chip": number(x.output_throughput_per_chip),
        "Cost of a million output": cost_text(x.cost_per_million_output_tokens),
    }


def _verdict(plan: Sweep, results: Sequence[LoadResult]) -> str:
    passed, failed = plan.bounds(results)
    broken = next((x for x in results if not gives_verdict(x)), None)
    is_open = not failed and (broken or results[0].partial)
    behind = ", since the server fell behind" * bool(failed and FELL_BEHIND in failed.doubts)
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
        sentences.append(f"{plan.load_of(failed):g} is not{behind}.")
    elif failed:
        sentences.append(
            f"The lowest {plan.over}, {plan.load_of(failed):g}, is beyond the limits{behind}."
        )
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
    return "\n".join(sentences)
