"""The files that --out, --csv and --plot name."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click

from slipstream_bench.common import outputs
from slipstream_bench.common.outputs import OutputFile
from slipstream_bench.reports.listing import SPREADSHEET, spreadsheet
from slipstream_bench.reports.plots import PLOT
from slipstream_bench.results.files import RESULTS, encoded, ended_well
from slipstream_bench.results.records import R


def result_saver(
    inputs: Iterable[Path | str | None],
    text: Callable[[Sequence[R]], str],
    out: Path | None,
    csv: Path | None = None,
    plot: Path | None = None,
    draw: Callable[[Sequence[R], str], bytes] = lambda results, suffix: b"",
) -> Callable[[Sequence[R]], None]:
    """Checks now that the files can be written. Returns a function that prints and saves."""
    named = (out, RESULTS), (csv, SPREADSHEET), (plot, PLOT)
    files = [OutputFile(path, kind) for path, kind in named if path]
    outputs.check(files, inputs)

    def save(results: Sequence[R]) -> None:
        contents = {
            RESULTS: lambda: encoded(results),
            SPREADSHEET: lambda: spreadsheet(results).encode(),
            PLOT: lambda: draw(results, plot.suffix if plot else ""),
        }
        try:  # A closed pipe must not lose the files, nor a full disk the figures.
            click.echo(text(results))
        finally:
            outputs.save({x: contents[x.kind] for x in files}, whole=ended_well(results))

    return save
