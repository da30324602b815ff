"""Runs under load, as text."""

from collections.abc import Iterator, Sequence

import msgspec

from slipstream_bench.reports.tables import (
    MEASURED,
    Table,
    flattened,
    middle,
    number,
    ratio_text,
    spread,
)
from slipstream_bench.reports.words import grouped, model_name, work_of, workload_words
from slipstream_bench.results.ratios import ratio
from slipstream_bench.results.records import LoadResult
from slipstream_engine.sizes import format_bytes

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per token",
    "itl": "Gap between tokens",
    "e2el": "Whole request",
}
_KINDS = ("mean", "median", "p90", "p99")


def describe(result: LoadResult) -> str:
    def rate(tokens: float) -> str:
        return f"{number(tokens)}   per chip {number(tokens / result.chips)}"

    rows = {
        "Server": f"{result.label}, {result.model_id}, chips: {result.chips}",
        "Workload": workload_words(result.workload),
        "Requests": f"{result.completed} done, {result.failed} failed, {result.duration:.1f} s"
        + " (partial: it was interrupted)" * result.cut_short,
        "Tokens": f"{result.total_input_tokens} in ({result.total_cached_tokens} cached), "
        f"{result.total_output_tokens} out",
        "Output tokens/s": rate(result.output_throughput),
        "All tokens/s": rate(result.total_token_throughput),
    }
    for name, words in _LATENCIES.items():
        figures = {kind: getattr(result, f"{kind}_{name}_ms") for kind in _KINDS}
        if figures["mean"] is not None:
            rows[f"{words}, ms"] = "   ".join(f"{x} {number(y)}" for x, y in figures.items())
    if result.good_requests is not None:
        sent = result.completed + result.failed
        rows["Goodput"] = (
            f"{number(result.request_goodput)} requests/s, {result.good_requests} of {sent}"
        )
    if result.cost_per_million_output_tokens is not None:
        rows["Cost of a million"] = (
            f"output tokens {result.cost_per_million_output_tokens:.4g}   "
            f"tokens in all {result.cost_per_million_tokens:.4g}"
        )
    if result.peak_memory_bytes:
        rows["Server's peak memory"] = format_bytes(result.peak_memory_bytes)
    return "\n".join(f"{name:<25}{value}" for name, value in rows.items())


def load_table(results: Sequence[LoadResult], *, in_turns: bool = False) -> Table:
    """A row for each model, workload and server, with the median of its runs. Servers that ran
    `in_turns` are also held against the first."""
    works = grouped(results, lambda x: (x.recipe, x.model_id, work_of(x), x.cut_short))
    return Table(row for runs in works for row in _rows(runs, in_turns))


def _rows(results: Sequence[LoadResult], in_turns: bool) -> Iterator[dict[str, object]]:
    servers = grouped(results, lambda x: (x.label, x.chips, repr(x.server), repr(x.environment)))
    baseline = [run.output_throughput for run in servers[0]]
    for runs in servers:
        first, speeds, against = runs[0], [run.output_throughput for run in runs], ""
        if in_turns and runs is not servers[0]:
            against = ratio_text(ratio(speeds, baseline, paired=len(speeds) == len(baseline)))
        failed, cached = (
            sum(getattr(x, y) for x in runs) for y in ("failed", "total_cached_tokens")
        )
        memory = max(run.peak_memory_bytes or 0 for run in runs)
        yield {
            "Kind": MEASURED + ", partial" * any(run.partial for run in runs),
            "Model": model_name(first),
            "Workload": workload_words(first.workload),
            "Server": first.label + _distinction(first, [each[0] for each in servers]),
            "Runs": len(runs),
            "Output tokens/s (range)": spread(speeds),
            "Per chip": number(middle(run.output_throughput_per_chip for run in runs)),
            "Against the first (95%)": against,
            "All tokens/s": number(middle(run.total_token_throughput for run in runs)),
            "First token, ms": number(middle(run.median_ttft_ms for run in runs)),
            "Per token, ms": number(middle(run.median_tpot_ms for run in runs)),
            "Peak memory": format_bytes(memory) if memory else "",
            "Cost of a million": number(middle(x.cost_per_million_output_tokens for x in runs)),
            "Cached tokens": cached or "",
            "Failed": failed or "",
        }


def _distinction(own: LoadResult, servers: Sequence[LoadResult]) -> str:
    """The first setting that tells a server from others of its label."""

    def settings(result: LoadResult) -> dict[str, object]:
        return flattened(result.server | {"client": msgspec.to_builtins(result.environment)})

    others = [settings(x) for x in servers if x is not own and x.label == own.label]
    differing = (
        f" ({x} {y})" for x, y in settings(own).items() if any(z.get(x) != y for z in others)
    )
    return next(differing, "")


def sweep_table(results: Sequence[LoadResult]) -> Table:
    return Table(
        {
            "Clients": x.workload.max_concurrency,
            "Sent a second": x.workload.request_rate and f"{x.workload.request_rate:g}",
            "Answered a second": number(x.request_throughput),
            "Requests": f"{x.completed}" + " (partial)" * x.cut_short,
            "Failed": x.failed,
            "Cached tokens": x.total_cached_tokens,
            "Output tokens/s": number(x.output_throughput),
            "Per chip": number(x.output_throughput_per_chip),
            "First token, ms: median": number(x.median_ttft_ms),
            "p99": number(x.p99_ttft_ms),
            "Per token, ms: median": number(x.median_tpot_ms),
            "p99 ": number(x.p99_tpot_ms),
            "Within the limits": x.good_requests,
            "Cost of a million output tokens": (y := x.cost_per_million_output_tokens)
            and f"{y:.4g}",
        }
        for x in results
    )
