"""Steps, quality, probes and projections, as tables."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slipstream_bench.projection.simulation import IDLE, WAITING
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.tables import MEASURED, PROJECTED, Table, median_of, number, spread
from slipstream_bench.reports.words import model_name, sampling_text, workload_text
from slipstream_bench.results.doubts import fell_short
from slipstream_bench.results.records import (
    HostCosts,
    LoadResult,
    Peaks,
    ProbeResult,
    Projection,
    QualityResult,
    Step,
    StepShape,
    StepsResult,
)
from slipstream_engine.sizes import format_bytes


def step_table(results: Sequence[StepsResult]) -> Table:
    return Table(_step_row(result, step) for result in results for step in result.steps)


def _step_row(result: StepsResult, step: Step) -> dict[str, object]:
    sequences, tokens, context = step.shape.sizes
    roofline, limit = step.roofline
    extremes = f" ({number(step.min_ms)}-{number(step.max_ms)})" * ((result.repeats or 0) > 1)
    return {
        "Kind": PROJECTED if result.priced_by else MEASURED + ", partial" * result.partial,
        "Engine": result.label,
        "Step": step_text(step.shape),
        "Context": context,
        "Sampling": (result.temperature and sampling_text(result.temperature, result.top_p)) or "",
        "ms": number(step.median_ms) + extremes,
        "Tokens/s": number(1000 * sequences * tokens / step.median_ms),
        "Roofline, ms": f"{number(roofline)} ({limit})" if roofline else "",
        "Share of it": f"{roofline / step.median_ms:.0%}" if roofline else "",
        "Doubts": doubt_names([result]),
    }


def step_text(shape: StepShape) -> str:
    return f"decode of {shape.sequences}" if shape.tokens == 1 else f"prefill of {shape.tokens}"


def peaks_text(peaks: Peaks) -> str:
    return (
        f"The roofline's peaks are {peaks.source}: {number(peaks.memory_bytes / 1e9)} GB/s, and "
        f"{number(peaks.float_operations / 1e9)} G float or {number(peaks.int8_operations / 1e9)} "
        "G int8 operations a second."
    )


def quality_table(results: Sequence[QualityResult]) -> Table:
    return Table(
        {
            "Kind": MEASURED + ", partial" * x.partial,
            "Text": f"{x.text}, {x.tokens:,} tokens",
            "Engine": x.label,
            "Kernels": x.server.get("kernels"),
            "Weights": format_bytes(x.server.get("weight_bytes", 0)),
            "Mean KL": f"{x.mean_kl:.4f}",
            "Same top token": f"{x.same_top_token:.1%}",
            "Perplexity": f"{x.exact_perplexity:.3f} to {x.perplexity:.3f}",
            "Change": f"{x.perplexity / x.exact_perplexity - 1:+.2%}",
            "Doubts": doubt_names([x]),
        }
        for x in results
    )


def probe_table(results: Sequence[ProbeResult]) -> Table:
    return Table(
        {
            "Kind": MEASURED + ", partial" * x.partial,
            "Figure": x.meaning,
            "Runs": len(x.values),
            "Median (range)": spread(x.values),
            "Target": f"at most {x.at_most:,g}",
            "Outcome": "met" if statistics.median(x.values) <= x.at_most else "missed",
            "Made of": "; ".join(f"{name}: {_count(y)}" for name, y in x.details.items()),
            "Doubts": doubt_names([x]),
        }
        for x in results
    )


def _count(figure: float) -> str:
    return f"{figure:,.0f}" if figure % 1 == 0 else number(figure)


def projection_table(results: Sequence[Projection], runs: Sequence[LoadResult] = ()) -> Table:
    """Shows each projection beside any measured runs of its recipe, server and workload."""

    def row(x: Projection) -> dict[str, object]:
        key, speed = (x.recipe, x.label, x.workload_name), x.projected.output_throughput
        alike = [y for y in runs if x.recipe and (y.recipe, y.label, y.workload_name) == key]
        measured = median_of(run.output_throughput for run in alike)
        uncapped, good = x.projected.replicas_output_throughput, x.projected.good_requests
        return {
            "Kind": PROJECTED,
            "Model": model_name(x),
            "Device": x.hardware,
            "Engine": x.label,
            **drafting_cells(x),
            "Workload": workload_text(x.workload),
            "Answers/s": x.workload.request_rate
            and number(x.completed and x.completed * speed / x.total_output_tokens),
            "Output tokens/s": number(speed),
            "Per chip": number(speed / x.chips),
            **latency_cells(x.projected.latencies),
            "Within the limits": f"{good} of {x.completed}" * (good is not None),
            "Cost of a million": cost_text(x.projected.cost_per_million_output_tokens),
            "Efficiencies halved": x.halved and number(x.halved.output_throughput),
            "Without the front end's cap": number(uncapped) * (uncapped > speed),
            "The measured median": number(measured),
            "Error": f"{speed / measured - 1:+.1%}" if measured and not fell_short(alike) else "",
            "Doubts": doubt_names([x, *alike]),
        }

    return Table(map(row, results))


def drafting_cells(projection: Projection) -> dict[str, str]:
    """The cells of plain decoding are empty."""
    found = projection.drafting
    accepted = found.counts.num_accepted_tokens if found else 0
    return {
        "Drafter": found.drafter if found else "",
        "Assumed acceptance": f"{found.acceptance:g}" if found else "",
        "Output from drafts": f"{accepted / projection.total_output_tokens:.0%}" * bool(found),
    }


def latency_cells(figures: Mapping[str, Any], tail: str = "p99") -> dict[str, str]:
    """`figures` uses the field names of a LoadResult."""
    cells = {}
    for name, words in (("ttft", "First token"), ("tpot", "Per token")):
        median, slow = (figures.get(f"{kind}_{name}_ms") for kind in ("median", tail))
        cells[f"{words}, ms ({tail})"] = f"{number(median)} ({number(slow)})" * bool(median)
    return cells


def cost_text(cost: float | None) -> str:
    return "" if cost is None else f"{cost:#.3g}" if cost < 100 else number(cost)


def time_table(results: Sequence[Projection]) -> Table:
    """Shows where the mean replica's time goes."""
    found = dict.fromkeys(part for x in results for part in x.seconds)
    parts = dict.fromkeys(sorted(found, key=lambda part: part in (WAITING, IDLE)))
    return Table(
        {
            "Kind": PROJECTED,
            "Of": ", ".join(filter(None, (x.recipe or model_name(x), x.label, x.workload_name))),
            "Steps": f"{x.steps:,}",
            "Preemptions": f"{x.preemptions:,}",
            **{
                part.capitalize(): f"{seconds / sum(x.seconds.values()):.0%}" if seconds else ""
                for part, seconds in (parts | x.seconds).items()
            },
            "Doubts": doubt_names([x]),
        }
        for x in results
    )


def host_text(results: Sequence[Projection]) -> str:
    def micro(
        seconds: Callable[[HostCosts], float],
        digits: int = 0,
        among: Sequence[Projection] = results,
    ) -> str:
        figures = sorted(1e6 * seconds(result.host) for result in among)
        return " to ".join(dict.fromkeys(f"{figures[end]:,.{digits}f}" for end in (0, -1)))

    each_request = micro(lambda x: x.front_end_per_request)
    drafted = [x for x in results if x.host.draft_dispatch]
    of_drafts = drafted and micro(lambda x: x.step + x.draft_dispatch, among=drafted)
    return (
        f"The host's costs are measured: {micro(lambda x: x.step + x.dispatch)} µs a step, "
        f"{micro(lambda x: x.step_per_sequence, 1)} µs more for each sequence in it, and "
        f"{micro(lambda x: x.front_end_per_token)} µs of the front end's time for a token"
        + f" and {each_request} µs for a request" * (each_request != "0")
        + ", over HTTP."
        + f" A step of the draft model costs the host {of_drafts} µs." * bool(drafted)
    )
