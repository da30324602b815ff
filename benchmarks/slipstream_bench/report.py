"""Results as text: one run for the terminal, and many as a Markdown table."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from slipstream_bench.results import Result

_COLUMNS = (
    "Model",
    "Clients, requests, in/out",
    "Server",
    "Runs",
    "Output tokens/s (range)",
    "Per chip",
    "All tokens/s (range)",
    "First token, ms",
    "Per token, ms",
)


def describe(result: Result) -> str:
    def latency(*figures: float | None) -> str:
        named = zip(("mean", "median", "p99"), figures, strict=True)
        return "   ".join(f"{name} {_number(figure)}" for name, figure in named)

    def rate(tokens: float) -> str:
        return f"{_number(tokens)}   per chip {_number(tokens / result.chips)}"

    rows = {
        "Server": f"{result.label}, {result.model_id}, chips: {result.chips}",
        "Requests": f"{result.completed} done, {result.failed} failed, {result.duration:.1f} s",
        "Tokens": f"{result.total_input_tokens} in ({result.total_cached_tokens} cached), "
        f"{result.total_output_tokens} out",
        "Output tokens/s": rate(result.output_throughput),
        "All tokens/s": rate(result.total_token_throughput),
        "Time to first token, ms": latency(
            result.mean_ttft_ms, result.median_ttft_ms, result.p99_ttft_ms
        ),
        "Time per token, ms": latency(
            result.mean_tpot_ms, result.median_tpot_ms, result.p99_tpot_ms
        ),
    }
    return "\n".join(f"{name:<25}{value}" for name, value in rows.items())


def markdown_table(results: Sequence[Result]) -> str:
    """One row for each model, workload and server, with the median of its runs."""
    groups: dict[tuple[str, int, int, int, int, float, str, int], list[Result]] = defaultdict(list)
    for result in results:
        load = result.workload
        shape = (load.input_len, load.output_len, load.max_concurrency, load.num_prompts)
        groups[result.model_id, *shape, load.temperature, result.label, result.chips].append(result)
    rows = [_COLUMNS, ("---",) * len(_COLUMNS), *(_row(groups[key]) for key in sorted(groups))]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows
    )


def _row(runs: list[Result]) -> tuple[str, ...]:
    def spread(figures: list[float]) -> str:
        return f"{_number(median(figures))} ({_number(min(figures))}-{_number(max(figures))})"

    def middle(figures: list[float | None]) -> str:
        known = [figure for figure in figures if figure is not None]
        return _number(median(known) if known else None)

    first, load = runs[0], runs[0].workload
    failed = sum(run.failed for run in runs)
    return (
        first.model_id.rpartition("/")[2],
        f"{load.max_concurrency}, {load.num_prompts}, {load.input_len}/{load.output_len}"
        + (f", temperature {load.temperature:g}" if load.temperature else ""),
        first.label,
        f"{len(runs)}" + (f" ({failed} requests failed)" if failed else ""),
        spread([run.output_throughput for run in runs]),
        middle([run.output_throughput / run.chips for run in runs]),
        spread([run.total_token_throughput for run in runs]),
        middle([run.median_ttft_ms for run in runs]),
        middle([run.median_tpot_ms for run in runs]),
    )


def _number(figure: float | None) -> str:
    if figure is None:
        return "n/a"
    return f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}"
