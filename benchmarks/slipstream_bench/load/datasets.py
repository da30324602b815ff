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

# The first of each that a record has is used.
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
_SPACE = re.compile(r"\s*")
_TITLE_LINES = 10  # That may stand above a header.
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma may be part of the text.


class Exchange(NamedTuple):
    prompt: str
    answer: str | int | None  # Its text, or its length.


class Dialogue(NamedTuple):
    system: str
    exchanges: tuple[Exchange, ...]


class _Fault(Exception):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


def read_dataset(path: Path) -> list[Dialogue]:
    """A chat with no prompt is there too, with no exchanges, so that a result can count it."""
    dialogues, empty = [], []
    try:
        text = read_user_text(path)
        is_json = path.suffix.lower() not in (".csv", ".tsv") and text.lstrip()[:1] in "[{"
        for line, record in _json_records(text) if is_json else _csv_records(text):
            try:
                dialogue = _dialogue(record)
            except ValueError as error:
                raise _Fault(line, error) from error
            dialogues.append(dialogue)
            if not dialogue.exchanges:
                empty.append(line)
    except _Fault as error:
        raise SetupError(f"{path}, {error}") from error
    if len(empty) == len(dialogues):
        raise SetupError(f"{path} holds no prompts")
    if empty:  # ShareGPT's own file has hundreds.
        log.warning("%s: %d chats have no prompt, the first at line %d", path, len(empty), empty[0])
    return dialogues


def _json_records(text: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values that follow one another, each with its line."""

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    decoder, at = json.JSONDecoder(), after_space(0)
    if in_array := text.startswith("[", at):
        at = after_space(at + 1)
    line, counted = 1, 0
    while True:
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text.startswith("]", at):
            if after_space(at + 1) < len(text):
                raise _Fault(line, "more follows the end of the array")
            return
        if at == len(text):
            if in_array:
                raise _Fault(line, "the file ends before its array does")
            return
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that was cut short is noticed only on the next.
            where = error.lineno if in_array else line
            raise _Fault(where, f"this is not JSON: {error.msg.removesuffix(' at')}") from error
        except (RecursionError, ValueError) as error:
            raise _Fault(line, f"this JSON cannot be read: {error}") from error
        yield line, record
        at = after_space(end)
        if in_array and text.startswith(",", at):
            at = after_space(at + 1)


def _csv_records(text: str) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    above, delimiter = _find_header(text)
    lines = io.StringIO(text.split("\n", above)[-1]).readlines()
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    if delimiter in ("\t", _NO_DELIMITER) and _quotes_are_text(lines, delimiter):
        reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    line = above + 1
    try:
        header = next(reader)
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _Fault(
                    line,
                    f"{len(cells)} fields stand under a header of {len(header)}; "
                    f"put quotes round a text that holds {delimiter!r}",
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _Fault(line, "a quote is out of place or not closed") from error


def _quotes_are_text(lines: list[str], delimiter: str) -> bool:
    """Tabs and single columns are often written with no quoting at all."""
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _find_header(text: str) -> tuple[int, str]:
    """How many lines stand above it, and its delimiter. A title may hold a known word too, so the
    line with the most of them wins, and of equals the first."""
    found = []
    for above, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if (names := {*map(_plain_name, cells)}) & {*_PROMPTS}:
                found.append((len(names & {*_PROMPTS, *_ANSWERS, *_LENGTHS}), above, delimiter))
    if not found:
        raise _Fault(1, f"the header needs a column named one of {', '.join(_PROMPTS)}")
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
            continue  # A benchmark offers no tools, so only what was said counts.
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
    return value.encode(errors="replace").decode()  # Half an emoji cannot be sent.
