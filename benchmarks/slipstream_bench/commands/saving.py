"""The files that --out, --csv and --plot name."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import click

from slipstream_bench.common import outputs
from slipstream_bench.common.outputs import Output
from slipstream_bench.reports.listing import SPREADSHEET, spreadsheet
from slipstream_bench.reports.plots import PLOT
from slipstream_bench.results.files import RESULTS, encoded, ended_well
from slipstream_bench.results.records import Record


class Files:
    """Made before the work, since it checks that they can be written."""

    def __init__(
        self,
        inputs: Iterable[Path | str | None],
        out: Path | None,
        csv: Path | None = None,
        plot: Path | None = None,
    ) -> None:
        named = (out, RESULTS), (csv, SPREADSHEET), (plot, PLOT)
        self._outputs = [Output(path, kind) for path, kind in named if path]
        self._suffix = plot.suffix if plot else ""
        outputs.check(self._outputs, inputs)

    def keep(
        self,
        results: Sequence[Record],
        text: Callable[[], str],
        draw: Callable[[str], bytes] = lambda suffix: b"",
    ) -> None:
        """Prints and saves. A closed pipe must not lose the files, nor a full disk the figures."""
        contents = {
            RESULTS: lambda: encoded(results),
            SPREADSHEET: lambda: spreadsheet(results).encode(),
            PLOT: lambda: draw(self._suffix),
        }
        try:
            click.echo(text())
        finally:
            outputs.save({x: contents[x.kind] for x in self._outputs}, whole=ended_well(results))
