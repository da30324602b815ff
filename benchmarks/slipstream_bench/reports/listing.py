"""Results of any kind, for the terminal or a spreadsheet."""

from collections.abc import Sequence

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
    StepsResult,
    of_type,
)

SPREADSHEET = starts_with("a spreadsheet of slipstream-bench", "kind,format_version,date,")


def listing_of_files(files: Sequence[Sequence[Record]]) -> str:
    """Each file of `qualify` describes one machine, so it gets tables of its own."""
    plain = [result for file in files if not of_type(StageResult, file) for result in file]
    qualified = [qualification_listing(file) for file in files if of_type(StageResult, file)]
    return "\n\n".join(filter(None, [listing(plain), *qualified]))


def listing(results: Sequence[Record]) -> str:
    loads = of_type(LoadResult, results)
    steps = of_type(StepsResult, results)
    projections = of_type(Projection, results)
    tables = [
        load_table(loads),
        engine_tables.step_table(steps),
        engine_tables.quality_table(of_type(QualityResult, results)),
        engine_tables.probe_table(of_type(ProbeResult, results)),
        engine_tables.projection_table(projections, loads),
        engine_tables.time_table(projections),
    ]
    notes = [engine_tables.peaks_text(x.peaks) for x in steps if x.peaks]
    notes += [engine_tables.host_text(projections)] if projections else []
    texts = [table.markdown(aligned=True) for table in tables if table.rows]
    return "\n\n".join([*texts, *doubt_notes(results), *dict.fromkeys(notes)])


def spreadsheet(results: Sequence[Record]) -> str:
    """Returns CSV with a row for each result, or for each of its steps or checks."""
    rows = []
    for result in results:
        whole = msgspec.to_builtins(result)
        whole["doubts"] = "; ".join(f"{name}: {x}" for name, x in doubts_of(result).items())
        steps = whole.pop("steps") if isinstance(result, StepsResult) else [{}]
        if isinstance(result, StageResult):
            steps = [{"check": check} for check in whole.pop("checks")] or steps
        rows += [flattened(whole | step) for step in steps]
    return as_csv(rows)
