"""Formats tables and figures. Every cell is escaped, so that no text is read as markup."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from slipstream_bench.results.ratios import Ratio

MEASURED, PROJECTED, PUBLISHED = "measured", "projected", "published"

# An underscore within a word is not markup. A colon or a dot could start a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


class Table:
    """Each row maps column names to cells. A column that is empty in every row is left out."""

    def __init__(self, rows: Iterable[Mapping[str, object]]) -> None:
        self.rows = [
            {x: "" if cell is None else str(cell) for x, cell in row.items()} for row in rows
        ]
        names = dict.fromkeys(name for row in self.rows for name in row)
        self.columns = [name for name in names if any(row.get(name) for row in self.rows)]

    def markdown(self, *, aligned: bool = False) -> str:
        lines = [list(map(escape, self.columns)), ["---"] * len(self.columns)]
        for row in self.rows:
            cells = [escape(row.get(name, "")) for name in self.columns]
            # Projections are in italics, so that nobody mistakes one for a measurement.
            kinds = [row.get("Kind") or name.rpartition(", ")[2] for name in self.columns]
            lines.append(
                [
                    f"*{cell}*" if kind == PROJECTED and cell and not aligned else cell
                    for kind, cell in zip(kinds, cells, strict=True)
                ]
            )
        widths = [max(map(len, column)) * aligned for column in zip(*lines, strict=True)]
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def escape(text: str) -> str:
    return _MARKUP.sub(lambda found: "\\" + found[0], _CONTROL.sub(" ", text)).strip()


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        risky = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
        return f"'{value}" if risky else value

    names, out = list(dict.fromkeys(x for record in records for x in record)), io.StringIO()
    csv.writer(out).writerows(
        map(cell, row) for row in [names, *(map(record.get, names) for record in records)]
    )
    return out.getvalue()


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    return {
        x: y for key, inner in value.items() for x, y in flattened(inner, f"{prefix}{key}.").items()
    }


def number(figure: float | None) -> str:
    if figure is None:
        return ""
    return f"{figure:.2f}" if figure < 10 else f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}"


def known(count: int | None) -> str:
    return "not known" if count is None else str(count)


def median_of(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return median(known) if known else None


def spread(figures: Sequence[float]) -> str:
    extremes = f" ({number(min(figures))}-{number(max(figures))})" * (len(figures) > 1)
    return number(median(figures)) + extremes


def ratio_text(found: Ratio) -> str:
    if found.interval is None:
        return f"{found.value:.2f} (one run)"
    low, high = found.interval
    text = f"{found.value:.2f} ({low:.2f}-{high:.2f})"
    return text if found.differs else f"{text}, no difference shown"
