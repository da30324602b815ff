"""Reads the lines of a batch, one at a time. A line that is no request says what is wrong."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TextIO

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_server.service.surrogates import repair_json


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

    def count(self) -> int | None:
        """None for a pipe, which can be read only once."""
        if not self._file.seekable():
            return None
        count = sum(1 for _ in self._texts())
        self._file.seek(0)
        return count

    def lines(self) -> Iterator[Line]:
        for position, (number, text) in enumerate(self._texts()):
            raw = text.encode(errors="surrogateescape")
            digest = hashlib.blake2b(b"%d %b" % (position, raw), digest_size=8).hexdigest()
            yield Line(position, number, digest, *self._parse(raw, number))

    def _texts(self) -> Iterator[tuple[int, str]]:
        """A line that is too long is cut short, just beyond the limit."""
        pieces = iter(lambda: self._file.readline(self._longest + 1), "")
        for number, text in enumerate(pieces, 1):
            if len(text) > self._longest and not text.endswith("\n"):
                next((x for x in pieces if x.endswith("\n")), None)
            else:  # Files that were joined have a byte-order mark at the start of each part.
                text = text.removeprefix("\ufeff").strip()
            if text:
                yield number, text

    def _parse(self, raw: bytes, number: int) -> tuple[Any, Request | str]:
        if len(raw) > self._longest:
            return None, f"it is longer than {self._longest} bytes (--max-request-bytes)"
        custom_id = None
        try:
            raw.decode()
            # The routes take half of a surrogate pair, and msgspec does not.
            raw = repair_json(raw)
            custom_id = msgspec.json.decode(raw, type=_Labelled).custom_id
            request = msgspec.json.decode(raw, type=Request)
            streams = msgspec.json.decode(request.body, type=_Streams).stream
        except UnicodeDecodeError as error:
            return None, f"it is not UTF-8 (byte {error.start}); convert the file with iconv"
        except msgspec.ValidationError as error:
            shape = '{"custom_id": TEXT, "method": "POST", "url": PATH, "body": {...}}'
            return custom_id, f"{error}; a line is {shape}"
        except (msgspec.DecodeError, RecursionError) as error:
            return None, f"{error}; each line must be one whole JSON object"
        if not self._seen.execute(
            "INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)
        ).rowcount:
            (first,) = self._seen.execute("SELECT line FROM ids WHERE id = ?", [custom_id])
            return custom_id, f"its custom_id is also that of line {first[0]}"
        if streams:
            return custom_id, "a batch cannot be streamed; leave out stream"
        return custom_id, request
