"""Runs under load, as text."""

from collections.abc import Iterator, Sequence

import msgspec

from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.speculation import acceptance_cells, decoding_text, same_answers
from slipstream_bench.reports.tables import (
    MEASURED,
    Table,
    flattened,
    known,
    median_of,
    number,
    ratio_text,
    spread,
)
from slipstream_bench.reports.words import (
    grouped,
    model_name,
    precision_text,
    work_of,
    workload_text,
)
from slipstream_bench.results.doubts import doubts_of, why_not_comparable
from slipstream_bench.results.figures import total
from slipstream_bench.results.ratios import ratio
from slipstream_bench.results.records import PLAIN, LoadResult
from slipstream_engine.sizes import format_bytes

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per token",
    "itl": "Gap between tokens",
    "e2el": "Whole request",
}
_KINDS = ("mean", "median", "p90", "p99")


def describe(results: Sequence[LoadResult]) -> str:
    """Formats the one result of `run`."""
    (result,) = results
    load, offered = result.workload, result.workload.request_rate or 0

    def rate(tokens: float | None, per_chip: float | None) -> str:
        return (number(tokens) or known(None)) + f"   per chip {number(per_chip)}" * bool(per_chip)

    rows = {
        "Server": f"{result.label}, {result.model_id}, chips: {known(result.chips)}, "
        f"over {result.protocol}",
        "Workload": workload_text(load),
        "Requests": f"{result.completed} done, {result.failed} failed, {result.duration:.1f} s"
        + " (partial: it was interrupted)" * result.cut_short,
        "Requests/s": f"{number(result.request_throughput)} answered"
        + f"   {offered:g}{' chats' * (load.turns > 1)} offered" * bool(offered),
        "Tokens": f"in {known(result.total_input_tokens)}   "
        f"cached {known(result.total_cached_tokens)}   out {result.total_output_tokens}",
        "Output tokens/s": rate(result.output_throughput, result.output_throughput_per_chip),
        "All tokens/s": rate(result.total_token_throughput, result.total_token_throughput_per_chip),
    }
    for name, words in _LATENCIES.items():
        figures = {kind: getattr(result, f"{kind}_{name}_ms") for kind in _KINDS}
        if figures["mean"] is not None:
            rows[f"{words}, ms"] = "   ".join(f"{x} {number(y)}" for x, y in figures.items())
    if result.cut_answers:
        rows["Tokens"] += f"   answers cut at the limit {result.cut_answers}"
    rows |= {name: cell for name, cell in acceptance_cells(results).items() if cell}
    if result.good_requests is not None:
        sent = result.completed + result.failed
        rows["Goodput"] = (
            f"{number(result.request_goodput)} requests/s, {result.good_requests} of {sent}"
        )
    if result.cost_per_million_output_tokens is not None:
        rows["Cost of a million"] = f"output tokens {result.cost_per_million_output_tokens:.4g}"
    if result.cost_per_million_tokens is not None:
        rows["Cost of a million"] += f"   tokens in all {result.cost_per_million_tokens:.4g}"
    if result.peak_memory_bytes:
        rows["Server's peak memory"] = format_bytes(result.peak_memory_bytes)
    lines = [*rows.items(), *(("Doubt", x) for x in doubts_of(result).values())]
    return "\n".join(f"{name:<25}{value}" for name, value in lines)


def load_table(results: Sequence[LoadResult], *, interleaved: bool = False) -> Table:
    """Has a row for each model, workload and server, with the median of its runs. Servers that ran
    `interleaved` are also compared with the first, and one with a drafter with its plain self."""
    works = grouped(
        results,
        lambda x: (
            x.recipe,
            x.model_id,
            work_of(x),
            x.prompts_sha256 or x.dataset_sha256,
            x.cut_short,
        ),
    )
    none_cached = all(run.total_cached_tokens == 0 for run in results)
    hidden = {"Cached tokens": ""} if none_cached else {}
    return Table(row | hidden for runs in works for row in _rows(runs, interleaved))


def _rows(results: Sequence[LoadResult], interleaved: bool) -> Iterator[dict[str, object]]:
    servers = grouped(
        results,
        lambda x: (x.label, x.chips, x.protocol, x.has_drafter, repr((x.server, x.environment))),
    )
    for runs in servers:
        first, speeds = runs[0], [run.output_throughput for run in runs]
        # A recipe names the plain server, and runs the two in turn.
        plain = next((x for x in servers if x[0].label == first.server.get(PLAIN)), [])
        is_compared = interleaved and servers[0] is not runs and servers[0] is not plain
        cut = total(run.cut_answers for run in runs)
        memory = max(run.peak_memory_bytes or 0 for run in runs)
        yield {
            "Kind": MEASURED + ", partial" * any(run.partial for run in runs),
            "Model": model_name(first),
            "Workload": workload_text(first.workload),
            "Server": _name(first) + _distinction(first, [each[0] for each in servers]),
            "Runs": len(runs),
            "Answers/s": first.workload.request_rate
            and number(median_of(run.request_throughput for run in runs)),
            "Output tokens/s (range)": spread(speeds),
            "Per chip": number(median_of(run.output_throughput_per_chip for run in runs)),
            "Against the first (95%)": _against(runs, servers[0]) if is_compared else "",
            "Gain over plain (95%)": _against(runs, plain) if plain else "",
            **acceptance_cells(runs),
            "Same answers as plain": same_answers(runs, plain),
            "Cut at the limit": f"{cut} of {sum(x.completed * x.workload.n for x in runs)}"
            * bool(cut),
            "All tokens/s": number(median_of(run.total_token_throughput for run in runs)),
            "First token, ms": number(median_of(run.median_ttft_ms for run in runs)),
            "Per token, ms": number(median_of(run.median_tpot_ms for run in runs)),
            "Peak memory": format_bytes(memory) if memory else "",
            "Cost of a million": number(median_of(x.cost_per_million_output_tokens for x in runs)),
            "Cached tokens": known(total(run.total_cached_tokens for run in runs)),
            "Failed": sum(run.failed for run in runs) or "",
            "Doubts": doubt_names(runs),
        }


def _against(runs: Sequence[LoadResult], baseline: Sequence[LoadResult]) -> str:
    if cause := why_not_comparable(runs, baseline):
        return f"no ratio: {cause}"
    ours, theirs = ([run.output_throughput for run in each] for each in (runs, baseline))
    return ratio_text(ratio(ours, theirs, paired=len(ours) == len(theirs)))


def _name(result: LoadResult) -> str:
    """A peer's dtype may differ from one workload to the next, under one label."""
    dtype = precision_text(result) if "flags" in result.server else ""
    name = result.label + f", {dtype}" * (dtype.lower() not in result.label.lower())
    # The row of a recipe's drafter has its gain, which tells it from plain decoding.
    return name + f", {decoding_text(result)}" * (result.has_drafter and PLAIN not in result.server)


def _distinction(own: LoadResult, servers: Sequence[LoadResult]) -> str:
    """Returns the first setting in which a server differs from others with the same label."""

    def settings(result: LoadResult) -> dict[str, object]:
        client = msgspec.to_builtins(result.environment)
        over = {"over": result.protocol or "an unknown protocol"}
        return flattened(over | result.server | {"client": client})

    others = [settings(x) for x in servers if x is not own and x.label == own.label]
    differing = (
        f" ({x} {y})" for x, y in settings(own).items() if any(z.get(x) != y for z in others)
    )
    return next(differing, "")
