"""Reads the lines of a batch, one at a time. A line that is no request says what is wrong."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TextIO

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_server.service.surrogates import repair_json, repair_text


class Request(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: msgspec.Raw  # The route parses it, as it would a client's bytes.


class _Labelled(msgspec.Struct):
    custom_id: Any = None


class _Streams(msgspec.Struct):
    stream: Any = None


class Line(NamedTuple):
    position: int  # Among the lines that are not blank, from 0.
    number: int  # As an editor counts.
    digest: str  # Of the position and the text, so line endings and blank lines do not change it.
    custom_id: Any
    request: Request | str  # Or why there is none.


class InputFile(contextlib.AbstractContextManager["InputFile"]):
    def __init__(self, path: str, longest: int) -> None:
        self.path, self._longest = path, longest
        try:
            # Bytes that are not UTF-8 get through here, so that they spoil only their own line.
            self._file: TextIO = open(path, encoding="utf-8", errors="surrogateescape")  # noqa: SIM115
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
        # A database with no name is a temporary file, so the ids of a long batch take no memory.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self._seen.close()

    def check(self) -> int | None:
        """Counts the lines, or gives None for a pipe, which can be read only once.

        A file with no request at all is in another format, so it is refused before a model loads.
        """
        if not self._file.seekable():
            return None
        count, has_request, first_fault = 0, False, ""
        for number, raw in self._texts():
            count += 1
            if not has_request:
                _, request = _parse(raw, self._longest)
                has_request = isinstance(request, Request)
                first_fault = first_fault or f". Line {number}: {request}"
        if not has_request:
            raise SetupError(f"{self.path} has no requests{first_fault}")
        self._file.seek(0)
        return count

    def lines(self) -> Iterator[Line]:
        for position, (number, raw) in enumerate(self._texts()):
            digest = hashlib.blake2b(b"%d %b" % (position, raw), digest_size=8).hexdigest()
            custom_id, request = _parse(raw, self._longest)
            if isinstance(request, Request) and (first := self._first_use(custom_id, number)):
                request = f"its custom_id is also that of line {first}"
            yield Line(position, number, digest, custom_id, request)

    def _first_use(self, custom_id: str, number: int) -> int | None:
        """The earlier line that has this id, if there is one."""
        insert = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        if self._seen.execute(insert, (custom_id, number)).rowcount:
            return None
        (first,) = self._seen.execute("SELECT line FROM ids WHERE id = ?", [custom_id]).fetchone()
        return int(first)

    def _texts(self) -> Iterator[tuple[int, bytes]]:
        """A line that is too long is cut short, just beyond the limit."""
        pieces = iter(lambda: self._file.readline(self._longest + 1), "")
        for number, text in enumerate(pieces, 1):
            if len(text) > self._longest and not text.endswith("\n"):
                next((x for x in pieces if x.endswith("\n")), None)
            else:  # Files that were joined have a byte-order mark at the start of each part.
                text = text.removeprefix("\ufeff").strip()
            if text:
                yield number, text.encode(errors="surrogateescape")


def _parse(raw: bytes, longest: int) -> tuple[Any, Request | str]:
    """The line's custom_id as far as it can be read, and its request or why it has none."""
    if len(raw) > longest:
        return None, f"it is longer than {longest} bytes (--max-request-bytes)"
    custom_id = None
    try:
        raw.decode()
        # The routes take half of a surrogate pair, and msgspec does not.
        raw = repair_json(raw)
        custom_id = msgspec.json.decode(raw, type=_Labelled).custom_id
        request = msgspec.json.decode(raw, type=Request)
        streams = msgspec.json.decode(request.body, type=_Streams).stream
    except UnicodeDecodeError as error:
        cause = f"it is not UTF-8 (byte {error.start}); save the file as UTF-8, uncompressed"
        return _id_in(raw), cause
    except msgspec.ValidationError as error:
        shape = '{"custom_id": TEXT, "method": "POST", "url": PATH, "body": {...}}'
        return custom_id, f"{error}; a line is {shape}"
    except (msgspec.DecodeError, RecursionError) as error:
        return _id_in(raw), f"{error}; each line must be one whole JSON object"
    if not request.url.startswith("/") or "?" in request.url:
        return custom_id, "its url must be a route's path alone, such as /v1/chat/completions"
    if streams:
        return custom_id, "a batch cannot be streamed; leave out stream"
    return custom_id, request


def _id_in(raw: bytes) -> str | None:
    """Python's parser takes the NaN that its writer makes, so such a line's error keeps its id."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(raw.decode(errors="replace"), strict=False):
            case {"custom_id": str(found)}:
                return repair_text(found)
    return None
