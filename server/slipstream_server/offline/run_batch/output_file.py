"""Writes the replies in the input's order, and finds where an earlier run stopped.

The output is its own record of progress. A reply's `id` holds a digest of the model with its
settings, and one of the line that it answers. A later run therefore knows the file for its own, or
for another job's, with no second file that could be lost or fall behind.
"""

import contextlib
import fcntl
import itertools
import os
import re
import sqlite3
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_server.offline.run_batch.input_file import Line

_ID_START = "batch_req_"
_ID = re.compile(rf"{_ID_START}(?P<job>[0-9a-f]{{16}})(?P<line>[0-9a-f]{{16}})")
_LINE_START = f'{{"id":"{_ID_START}'.encode()


class Reply(NamedTuple):
    status: int
    body: bytes  # JSON.


class _Written(msgspec.Struct):
    id: str
    error: Any


class OutputFile(contextlib.AbstractContextManager["OutputFile"]):
    """Nothing in the file changes before `begin`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.count = self.failures = 0  # Of all the replies so far, an earlier run's included.
        self._written = self._kept_bytes = 0
        self._job, self._torn = "", b""
        self._next: Line | None = None
        with self._errors_named():
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
            try:
                if self._is_regular:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise SetupError(f"another run is writing to {path}") from None
        # Any number of replies may be waiting behind one long answer, so they wait on disk.
        self._early = sqlite3.connect("", check_same_thread=False)
        self._early.execute("CREATE TABLE early (position INTEGER PRIMARY KEY, text BLOB)")

    def __exit__(self, *exception: object) -> None:
        self._early.close()
        with self._errors_named(), self._file:
            if self._is_regular:
                os.fsync(self._file.fileno())

    def skip_answered(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Returns the lines that the file does not answer yet."""
        if not self._is_regular:
            return lines
        with self._errors_named(), open(self.path, "rb") as file:
            if not _agree(file.peek(), _LINE_START):
                raise self._refusal("is not the output of a `slipstream run-batch`")
            for text in file:
                if text.endswith(b"\n"):
                    self._keep(text, next(lines, None))
                else:
                    self._torn = text
        self._written, self._next = self.count, next(lines, None)
        return itertools.chain([self._next] if self._next else [], lines)

    def begin(self, job: str) -> None:
        """`job` is the digest of the model and its settings. Drops all that was not kept."""
        if self._job not in ("", job):
            raise self._refusal(
                "has the answers of another model, or of other settings (such as the context, "
                "precision, seed, template or a limit on requests), and resumes only with those"
            )
        self._job = job
        if self._torn and not (
            self._next and _agree(self._torn, _LINE_START + (job + self._next.digest).encode())
        ):
            raise self._refusal("ends in a line that this job did not write")
        if self._is_regular:
            with self._errors_named():
                self._file.truncate(self._kept_bytes)

    def add(self, line: Line, reply: Reply) -> None:
        text = self._encode(line, reply)
        self.count += 1
        self.failures += reply.status != 200
        if line.position > self._written:
            self._early.execute("INSERT INTO early VALUES (?, ?)", (line.position, text))
            return
        self._write(text)
        query = "SELECT text FROM early WHERE position = ?"
        while found := self._early.execute(query, [self._written]).fetchone():
            self._write(found[0])
        self._early.execute("DELETE FROM early WHERE position < ?", [self._written])

    def _keep(self, text: bytes, line: Line | None) -> None:
        try:
            written = msgspec.json.decode(text, type=_Written)
        except (msgspec.DecodeError, UnicodeDecodeError):
            written = _Written("", None)
        found = _ID.fullmatch(written.id)
        if not found or self._job not in ("", found["job"]):
            raise self._refusal(f"has a line {self.count + 1} that this job did not write")
        if not line:
            raise self._refusal("has more lines than the input")
        if found["line"] != line.digest:
            raise self._refusal(f"answers another input, which differs at line {line.number}")
        self._job = found["job"]
        self._kept_bytes += len(text)
        self.count += 1
        self.failures += written.error is not None

    def _encode(self, line: Line, reply: Reply) -> bytes:
        error = None
        if reply.status != 200:
            found = msgspec.json.decode(reply.body)["error"]
            message = f"line {line.number}: {found['message']}"
            error = {"code": found.get("code") or found["type"], "message": message}
        response = {
            "status_code": reply.status,
            "request_id": request_id_of(line),
            "body": msgspec.Raw(reply.body),
        }
        start = {"id": _ID_START + self._job + line.digest, "custom_id": line.custom_id}
        return msgspec.json.encode(start | {"response": response, "error": error}) + b"\n"

    def _write(self, text: bytes) -> None:
        with self._errors_named():
            while text:
                text = text[self._file.write(text) :]
        self._written += 1

    def _refusal(self, fact: str) -> SetupError:
        return SetupError(f"{self.path} {fact}; name another file, or pass --overwrite")

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write to {self.path}: {error.strerror}") from error


def request_id_of(line: Line) -> str:
    return f"req_{line.digest}"


def _agree(torn: bytes, start: bytes) -> bool:
    """Whether one begins with the other. After a power cut, a file may end in zero bytes."""
    torn = torn.rstrip(b"\0")
    return torn[: len(start)] == start[: len(torn)]
