"""What `qualify` found, as Markdown. Its file may be a stranger's, so all its text is escaped."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from slipstream_bench.reports.caveats import doubt_names, doubt_notes
from slipstream_bench.reports.engine_tables import latency_cells, step_text
from slipstream_bench.reports.tables import MEASURED, PROJECTED, Table, escape, number
from slipstream_bench.reports.words import dtype_text, machine_text, model_name, workload_text
from slipstream_bench.results.records import (
    FASTEST,
    Check,
    LoadResult,
    Projection,
    Record,
    StageResult,
    StepsResult,
    of_type,
)

_ROUND_TRIP = (
    "A measured step lasts until its tokens reach the host, and a projected one is the chip's time "
    "alone. So their ratio overstates the gap for the shortest steps."
)


def qualification_listing(results: Sequence[Record]) -> str:
    """Puts the verdicts last, since a terminal's last lines stay in sight."""
    checks = _check_table(results)
    parts = [checks.markdown()] if checks.rows else []
    return "\n\n".join([*parts, *_main_parts(results, aligned=True)])


def qualification_parts(results: Sequence[Record]) -> Iterator[str]:
    """Yields the paragraphs and tables of a section of summary.md."""
    yield from _main_parts(results, aligned=False)
    if (checks := _check_table(results)).rows:
        yield f"<details><summary>Checks</summary>\n\n{checks.markdown()}\n\n</details>"


def _main_parts(results: Sequence[Record], *, aligned: bool) -> Iterator[str]:
    stages = of_type(StageResult, results)
    yield _opening(stages)
    yield _stage_table(stages).markdown()  # An error is too wide to align.
    figures = _step_table(results), _load_table(results)
    yield from (table.markdown(aligned=aligned) for table in figures if table.rows)
    if any(isinstance(x, StepsResult) and x.priced_by for x in results):
        yield _ROUND_TRIP
    yield from doubt_notes(results)


def check_text(check: Check) -> str:
    return f"{check.subject}: {_findings(check)}"


def _findings(check: Check) -> str:
    figures = ", ".join(f"{name}: {_figure(value)}" for name, value in check.figures.items())
    return " ".join(filter(None, (check.detail, figures and f"({figures})")))


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else number(value)


def _opening(stages: Sequence[StageResult]) -> str:
    place, counts = stages[0].environment, Counter(stage.verdict for stage in stages)
    versions = [f"{x} {y}" for x, y in place.packages.items() if x in ("jax", "libtpu")]
    return escape(
        f"Measured on {stages[0].date} at {place.commit or 'an unknown commit'}, "
        f"with {' and '.join(versions) or 'unknown packages'}, on {machine_text(place.machine)}. "
        f"Stages: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}."
    )


def _stage_table(stages: Sequence[StageResult]) -> Table:
    def remarks(stage: StageResult) -> str:
        plain = ("passed", "note")
        telling = (x for x in stage.checks if x.verdict not in plain or x.subject == FASTEST)
        return "; ".join(filter(None, [*map(check_text, telling), stage.cause]))

    return Table(
        {
            "Stage": stage.label,
            "Verdict": stage.verdict,
            "Seconds": f"{stage.seconds:.0f}" * bool(stage.seconds),
            "Remarks": remarks(stage),
        }
        for stage in stages
    )


def _check_table(results: Sequence[Record]) -> Table:
    return Table(
        {"Stage": stage.label, "Check": x.subject, "Verdict": x.verdict, "Found": _findings(x)}
        for stage in of_type(StageResult, results)
        for x in stage.checks
    )


def _step_table(results: Sequence[Record]) -> Table:
    """A stage's prices follow its timings in the file."""
    rows = []
    for timed, after in itertools.pairwise([*results, None]):
        if not isinstance(timed, StepsResult) or timed.priced_by:
            continue
        prices = {}
        if isinstance(after, StepsResult) and after.priced_by and after.label == timed.label:
            prices = {step.shape: step.median_ms for step in after.steps}
        for step in timed.steps:
            price, (roofline, _) = prices.get(step.shape), step.roofline
            rows.append(
                {
                    **_engine_cells(timed),
                    "Step": step_text(step.shape),
                    "Context": step.shape.context,
                    f"ms, {MEASURED}": number(step.median_ms),
                    f"ms, {PROJECTED}": number(price),
                    "Measured over projected": number(step.median_ms / price) if price else "",
                    "Roofline, ms": number(roofline or None),
                    "Doubts": doubt_names([timed]),
                }
            )
    return Table(rows)


def _load_table(results: Sequence[Record]) -> Table:
    rows = []
    for result in results:
        if isinstance(result, LoadResult):
            kind, speed = MEASURED, result.output_throughput
            latencies = msgspec.structs.asdict(result)
        elif isinstance(result, Projection):
            kind, speed = PROJECTED, result.projected.output_throughput
            latencies = result.projected.latencies
        else:
            continue
        rows.append(
            {
                "Kind": kind,
                **_engine_cells(result),
                "Replicas": result.server.get("replicas"),
                "Workload": workload_text(result.workload),
                "Output tokens/s": number(speed),
                **latency_cells(latencies),
                "Doubts": doubt_names([result]),
            }
        )
    return Table(rows)


def _engine_cells(result: Record) -> dict[str, object]:
    facts = result.server
    return {
        "Model, with dummy weights": model_name(result),
        "dtype": dtype_text(facts.get("quantization"), facts.get("kv_cache_dtype")),
        "Devices": f"{getattr(result, 'chips', '')} x {facts.get('device', '')}",
        "Kernels": facts.get("kernels"),
    }
