"""Results of any kind, for the terminal or a spreadsheet."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from slipstream_bench.common.outputs import starts_with
from slipstream_bench.reports import engine_tables
from slipstream_bench.reports.caveats import doubt_notes
from slipstream_bench.reports.load_tables import load_table
from slipstream_bench.reports.qualification import qualification_listing
from slipstream_bench.reports.tables import as_csv, flattened
from slipstream_bench.results.doubts import doubts_of
from slipstream_bench.results.records import (
    LoadResult,
    ProbeResult,
    Projection,
    QualityResult,
    Record,
    StageResult,
    StepResult,
)

R = TypeVar("R", bound=Record)

SPREADSHEET = starts_with("a spreadsheet of slipstream-bench", "kind,format_version,date,")


def only(kind: type[R], results: Iterable[Record]) -> list[R]:
    return [result for result in results if isinstance(result, kind)]


def listing_of_files(files: Sequence[Sequence[Record]]) -> str:
    """A file of `qualify` is one machine's account, so it shares no table with another."""
    plain = [result for file in files if not only(StageResult, file) for result in file]
    qualified = [qualification_listing(file) for file in files if only(StageResult, file)]
    return "\n\n".join(filter(None, [listing(plain), *qualified]))


def listing(results: Sequence[Record]) -> str:
    loads, steps, projections = (
        only(LoadResult, results),
        only(StepResult, results),
        only(Projection, results),
    )
    tables = [
        load_table(loads),
        engine_tables.step_table(steps),
        engine_tables.quality_table(only(QualityResult, results)),
        engine_tables.probe_table(only(ProbeResult, results)),
        engine_tables.projection_table(projections, loads),
        engine_tables.time_table(projections),
    ]
    notes = [engine_tables.peaks_words(x.peaks) for x in steps if x.peaks]
    notes += [engine_tables.host_words(projections)] if projections else []
    texts = [table.markdown(aligned=True) for table in tables if table.rows]
    return "\n\n".join([*texts, *doubt_notes(results), *dict.fromkeys(notes)])


def spreadsheet(results: Sequence[Record]) -> str:
    """A row for each result, or for each of its steps or checks."""
    rows = []
    for result in results:
        whole = msgspec.to_builtins(result)
        whole["doubts"] = "; ".join(f"{name}: {x}" for name, x in doubts_of(result).items())
        steps = whole.pop("steps") if isinstance(result, StepResult) else [{}]
        if isinstance(result, StageResult):
            steps = [{"check": check} for check in whole.pop("checks")] or steps
        rows += [flattened(whole | step) for step in steps]
    return as_csv(rows)
