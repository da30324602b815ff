"""Splits a data set's file into records. The suffix of its name gives the format."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from slipstream_bench.common.user_files import DECOMPRESSORS, read_user_text
from slipstream_bench.load.dataset_fields import (
    ANSWERS,
    ASKING,
    LENGTHS,
    decoded,
    is_chat,
    is_ids,
    plain_name,
)
from slipstream_engine.errors import SetupError

Records = Iterator[tuple[int, Any]]  # Each record comes with its line.

_UNREAD = (".arrow", ".parquet", ".tar", ".tgz", ".xls", ".xlsx", ".zip", ".zst")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{])')
_RECORD_START = re.compile(r"[^\s,]")
_TITLE_LINES = 10  # The header is looked for in this many lines.
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma may be part of the text.
_NEEDED = {*ASKING, "body", "request"}  # A header has one of these.
_COLUMNS = {*_NEEDED, *ANSWERS, *LENGTHS}


class LineError(Exception):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


def records_of(path: Path) -> Records:
    name = Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path
    if (suffix := name.suffix.lower()) in _UNREAD:
        raise SetupError(f"{path}: {suffix} files are not read; save it as {', '.join(_FORMATS)}")
    records = _FORMATS.get(suffix, _unnamed_records)(read_user_text(path))
    first = list(itertools.islice(records, 2))
    if len(first) == 1:
        return ((line, each) for line, whole in first for each in _records_in(whole))
    return itertools.chain(first, records)


def _records_in(whole: Any) -> list[Any]:
    """A file's only object may hold the records in a list, or by column as pandas writes them."""
    if not (isinstance(whole, dict) and whole):
        return [whole]
    if all(isinstance(x, dict) and x and all(map(str.isdecimal, x)) for x in whole.values()):
        rows = dict.fromkeys(row for column in whole.values() for row in column)
        return [{name: column.get(row) for name, column in whole.items()} for row in rows]
    lists = [x for x in whole.values() if isinstance(x, list) and x]
    if len(lists) != 1 or not _NEEDED.isdisjoint(map(plain_name, whole)):
        return [whole]
    return lists[0] if len(whole) == 1 or isinstance(lists[0][0], dict) else [whole]


def _json_records(text: str) -> Records:
    """Yields the items of one array, or else the values that follow one another."""
    if not text.lstrip().startswith("["):
        return _json_values(text, in_array=False)
    head, _, rest = text.strip().partition("\n")
    if rest.lstrip().startswith("[") and isinstance(decoded(head), list):
        return _json_lines(text)
    if not text.rstrip().endswith("]"):
        cause = "the file ends before its array does, or more follows the array"
        raise LineError(1 + text.count("\n"), cause)
    items = list(_json_values(text.replace("[", "", 1).rstrip().removesuffix("]"), in_array=True))
    values = [value for _, value in items]
    return iter([(items[0][0], values)] if _is_one_record(values) else items)


def _is_one_record(values: list[Any]) -> bool:
    """A list is one record if it holds token ids or messages, and otherwise it holds records."""
    return is_ids(values) or is_chat(values)


def _json_lines(text: str) -> Records:
    for line, value in _json_values(text, in_array=False):
        holds_records = isinstance(value, list) and not _is_one_record(value)
        yield from ((line, record) for record in (value if holds_records else [value]))


def _json_values(text: str, *, in_array: bool) -> Records:
    """`json.loads` keeps no positions, so this decodes one record at a time."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _RECORD_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the decoder notices a truncated line only on the next one.
            where = error.lineno if in_array else line
            raise LineError(where, f"this is not JSON: {error.msg.removesuffix(' at')}") from error
        except (RecursionError, ValueError) as error:
            raise LineError(line, f"this JSON cannot be read: {error}") from error
        yield line, record


def _text_records(text: str) -> Records:
    """Yields a prompt for each line. A spreadsheet saves its tables as .txt too, and a logger its
    JSON, so a header or an opening record says that this is one of those."""
    lines = [(at, line.strip()) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    top = [line for _, line in lines[:_TITLE_LINES]]
    if _JSON_START.match(text) or any(_is_header(x, is_first=x == top[0]) for x in top):
        return _unnamed_records(text)
    return _json_lines(text) if _are_ids(line for _, line in lines) else iter(lines)


def _are_ids(texts: Iterable[str]) -> bool:
    """One prompt among others may look like token ids by chance."""
    return all(is_ids(decoded(text)) for text in texts if text)


def _is_header(line: str, *, is_first: bool) -> bool:
    """One column's name could also be a word of a prompt, as in "Text, please"."""
    known = {plain_name(cell.strip(' "')) for cell in re.split(r"[,;\t|]", line)} & _COLUMNS
    is_plain = is_first and not re.search(r"[,;|] ", line)
    return bool(known & _NEEDED) and (is_plain or len(known) > 1)


def _unnamed_records(text: str) -> Records:
    return _json_records(text) if text.lstrip()[:1] in "[{" else _csv_records(text)


def _csv_records(text: str) -> Records:
    rows = list(_csv_rows(text))
    for name in {name for _, row in rows[:1] for name in row if plain_name(name) == "prompt"}:
        if _are_ids(row[name] for _, row in rows):
            rows = [(line, row | {name: decoded(row[name])}) for line, row in rows]
    return iter(rows)


def _csv_rows(text: str) -> Records:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text).readlines()
    above, delimiter = _find_header(lines)
    reader = csv.reader(lines[above:], delimiter=delimiter, strict=True, skipinitialspace=True)
    if delimiter in ("\t", _NO_DELIMITER) and _quotes_are_text(lines[above:], delimiter):
        reader = csv.reader(lines[above:], delimiter=delimiter, quoting=csv.QUOTE_NONE)
    line = above + 1
    try:
        header = next(reader)
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise LineError(
                    line,
                    f"{len(cells)} fields stand under a header of {len(header)}; "
                    f"put quotes round a text that holds {delimiter!r}",
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, "a quote is out of place or not closed") from error


def _quotes_are_text(lines: list[str], delimiter: str) -> bool:
    """Files with tabs or with one column are often written without any quoting."""
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the number of lines above the header, and its delimiter. A title may hold a column's
    name too, so the header is the first line with the most known names."""
    found = []
    for above, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if (names := {*map(plain_name, cells)}) & _NEEDED:
                found.append((len(names & _COLUMNS), above, delimiter))
    if not found:
        raise LineError(1, f"the header needs a column named one of {', '.join(ASKING)}")
    return max(found, key=lambda each: each[0])[1:]


_FORMATS: dict[str, Callable[[str], Records]] = {
    ".json": _json_records,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _csv_records,
    ".tsv": _csv_records,
    ".txt": _text_records,
}
