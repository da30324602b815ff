"""Reads a user's prompts: ShareGPT's JSON, JSON Lines, or CSV."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slipstream_bench.common.user_files import read_user_text
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

# In each group, the first name that a record has is used.
_PROMPTS = ("prompt", "question", "instruction", "input", "text")
_ANSWERS = ("completion", "response", "answer", "output")
_LENGTHS = ("output_len", "output_tokens", "max_tokens")
_CHATS = ("conversations", "conversation", "messages")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_RECORD_START = re.compile(r"[^\s,]")
_TITLE_LINES = 10  # The header is looked for in this many lines.
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma may be part of the text.


class Exchange(NamedTuple):
    prompt: str
    answer: str | int | None  # Its text, or its length.


class Dialogue(NamedTuple):
    system: str
    exchanges: tuple[Exchange, ...]


class _LineError(Exception):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


def read_dataset(path: Path) -> list[Dialogue]:
    """A chat without a prompt is returned with no exchanges, so that a result can count it."""
    dialogues, empty = [], []
    try:
        text = read_user_text(path)
        is_json = path.suffix.lower() not in (".csv", ".tsv") and text.lstrip()[:1] in "[{"
        for line, record in _json_records(text) if is_json else _csv_records(text):
            try:
                dialogues.append(dialogue := _dialogue(record))
            except ValueError as error:
                raise _LineError(line, error) from error
            if not dialogue.exchanges:
                empty.append(line)
    except _LineError as error:
        raise SetupError(f"{path}, {error}") from error
    if len(empty) == len(dialogues):
        raise SetupError(f"{path} holds no prompts")
    if empty:  # ShareGPT's own file has hundreds.
        log.warning("%s: %d chats have no prompt, the first at line %d", path, len(empty), empty[0])
    return dialogues


def _json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Yields the items of one array, or the values of JSON Lines, each with its line.

    `json.loads` keeps no positions, so this decodes one record at a time.
    """
    if in_array := text.lstrip().startswith("["):
        if not text.rstrip().endswith("]"):
            cause = "the file ends before its array does, or more follows the array"
            raise _LineError(1 + text.count("\n"), cause)
        text = text.replace("[", "", 1).rstrip().removesuffix("]")
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _RECORD_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the decoder notices a truncated line only on the next one.
            where = error.lineno if in_array else line
            raise _LineError(where, f"this is not JSON: {error.msg.removesuffix(' at')}") from error
        except (RecursionError, ValueError) as error:
            raise _LineError(line, f"this JSON cannot be read: {error}") from error
        yield line, record


def _csv_records(text: str) -> Iterator[tuple[int, Any]]:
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
                raise _LineError(
                    line,
                    f"{len(cells)} fields stand under a header of {len(header)}; "
                    f"put quotes round a text that holds {delimiter!r}",
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _LineError(line, "a quote is out of place or not closed") from error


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
            if (names := {*map(_plain_name, cells)}) & {*_PROMPTS}:
                found.append((len(names & {*_PROMPTS, *_ANSWERS, *_LENGTHS}), above, delimiter))
    if not found:
        raise _LineError(1, f"the header needs a column named one of {', '.join(_PROMPTS)}")
    return max(found, key=lambda each: each[0])[1:]


def _plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _fields(record: Any, what: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{what} must be an object, not {json.dumps(record)[:40]}")
    return {_plain_name(name): value for name, value in record.items() if value is not None}


def _dialogue(record: Any) -> Dialogue:
    fields = _fields({"prompt": record} if isinstance(record, str) else record, "a record")

    def first(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in fields), None)

    length = None
    if (name := first(_LENGTHS)) and (given := str(fields[name]).strip()):
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}([.,]00?)?", given):
            raise ValueError(f"{name} must be a whole number from 1 up, not {given[:40]!r}")
        length = int(re.split("[.,]", given)[0])
    if name := first(_CHATS):
        system, exchanges = _chat(fields[name], name)
        return Dialogue(system, tuple(x._replace(answer=length or x.answer) for x in exchanges))
    if (name := first(_PROMPTS)) is None:
        raise ValueError(f"the record has none of {', '.join(_PROMPTS + _CHATS)}")
    prompt = _text(fields[name], name)
    for more in ("input", "context") if name == "instruction" else ("context",):
        if fields.get(more) and isinstance(fields[more], str):  # As in Alpaca and Dolly.
            prompt += "\n" + _text(fields[more], more)
    if not prompt.strip():
        raise ValueError(f"the {name} is empty")
    answer = length or (str(fields[name]) if (name := first(_ANSWERS)) else None)
    return Dialogue(_text(fields.get("system", ""), "system"), (Exchange(prompt, answer),))


def _chat(messages: Any, name: str) -> Dialogue:
    if not isinstance(messages, list):
        raise ValueError(f"{name} must be a list of messages")
    system = ""
    exchanges: list[Exchange] = []
    for number, message in enumerate(messages, 1):
        fields = _fields(message, f"message {number}")
        speaker = str(fields.get("from", fields.get("role")))
        if (role := _ROLES.get(speaker.strip().lower())) is None:
            raise ValueError(
                f"message {number} is from {speaker[:40]!r}, not one of {', '.join(_ROLES)}"
            )
        if role == "tool" or fields.keys() & {"tool_calls", "function_call"}:
            continue  # A benchmark offers no tools, so their calls and results are skipped.
        text = _text(fields.get("value", fields.get("content")), f"the text of message {number}")
        if role == "user" and text.strip():
            exchanges.append(Exchange(text, None))
        elif role == "assistant" and exchanges and exchanges[-1].answer is None:
            exchanges[-1] = exchanges[-1]._replace(answer=text)
        elif role == "system" and not exchanges:
            system += text
    return Dialogue(system, tuple(exchanges))


def _text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        return "\n".join(_text(part["text"], name) for part in value)  # OpenAI's parts.
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {json.dumps(value)[:40]}")
    return value.encode(errors="replace").decode()  # A lone surrogate cannot be sent as UTF-8.
