"""Logs and counts each request, as it ends."""

import contextlib
import contextvars
import functools
import logging
import re
import secrets
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Counter

from slipstream_server.errors import GenerationFailed, InvalidRequest, ServiceError, Unavailable
from slipstream_server.service.generation import Generation
from slipstream_server.service.unknown_keys import note_ignored
from slipstream_server.telemetry import logs
from slipstream_server.telemetry.metrics import FrontEndMetrics

log = logging.getLogger(logs.REQUEST_LOGGER)

_VALID_ID = re.compile(r"[!-~]{1,128}")
_NAME = re.compile(r"[\w\[\],-]{1,40}", re.ASCII)  # A key that looks otherwise may be a prompt.
# W3C's format, without the ids that it forbids. Any other value may be a user's text.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)
_LONGEST = 200
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_METHODS = ("GET", "HEAD", "OPTIONS", "POST")


@dataclass
class LogEntry:
    id: str
    method: str | None  # It is None for gRPC, and "" for a request that is not valid HTTP.
    route: str | None = None  # One of the server's routes, and never text from the client.
    path: str | None = None  # What the client asked for, if that was not found.
    status: int | str | None = None  # None if the client left before one was sent.
    generation: Generation | None = None
    cause: str | None = None  # Why the request was refused.
    reply_id: str | None = None
    traceparent: str | None = None

    def record_error(self, error: ServiceError) -> None:
        """Records the final error."""
        self.cause = self.cause or _cause(error)
        if self.generation and not self.generation.is_done:
            self.generation.fail(error)

    def record_path(self, path: bytes, api_key: str | None) -> None:
        """Escapes it as in a URL. A wrong base URL may have put the key in it."""
        if not api_key or api_key.encode() not in urllib.parse.unquote_to_bytes(path):
            self.path = urllib.parse.quote(path[:_LONGEST], safe="/%:")[:_LONGEST]


def _cause(error: ServiceError) -> str:
    """The message about a client's mistake may quote the request, so it is left out."""
    if not isinstance(error, InvalidRequest):
        return str(error)
    keys = error.param.split(".") if error.param else []
    param = ".".join(key if _NAME.fullmatch(key) else "*" for key in keys)
    return ", ".join(filter(None, (error.code or "invalid_request", param, error.reason)))


_current = contextvars.ContextVar[LogEntry | None]("entry", default=None)


@contextlib.contextmanager
def logged(
    given_id: str,
    method: str | None,
    metrics: FrontEndMetrics,
    *,
    quiet: bool = False,
    traceparent: str = "",
) -> Iterator[LogEntry]:
    """`quiet` is for probes, whose lines would flood the log."""
    entry = LogEntry(
        given_id if _VALID_ID.fullmatch(given_id) else f"req_{secrets.token_hex(16)}", method
    )
    start = time.monotonic()
    entry_token, id_token = _current.set(entry), logs.request_id.set(entry.id)
    if _TRACEPARENT.fullmatch(traceparent):
        entry.traceparent = traceparent
    elif traceparent:
        note_ignored("a malformed value of the header", "traceparent")
    try:
        yield entry
    finally:
        if not quiet:
            counter = metrics.grpc_requests if method is None else metrics.http_requests
            _series(counter, method, entry.route, entry.status).inc()
            _write(entry, start)
        _current.reset(entry_token)
        logs.request_id.reset(id_token)


@functools.lru_cache(1024)  # Looking a series up by its labels costs more than counting does.
def _series(counter: Counter, method: str | None, *others: object) -> Counter:
    labels = others if method is None else (method if method in _METHODS else "other", *others)
    return counter.labels(*(label or "none" for label in labels))


def attach(generation: Generation) -> None:
    if entry := _current.get():
        entry.generation = generation


def name_reply(reply_id: str) -> None:
    """The id in the reply's body is often all that a client has kept."""
    if entry := _current.get():
        entry.reply_id = reply_id


def as_service_error(error: Exception) -> ServiceError:
    """Records the error that ends a request. An unexpected one is logged without its message."""
    if isinstance(error, ServiceError):
        # Their tracebacks hold the request in cycles that only a full collection would free.
        error.__cause__ = error.__context__ = None
        if entry := _current.get():
            entry.record_error(error)
        return error.with_traceback(None)
    log.error("A request met a fault in the server: %s", logs.without_message(error))
    return as_service_error(
        GenerationFailed(f"the server met a fault of its own ({type(error).__name__})")
    )


def _write(entry: LogEntry, start: float) -> None:
    generation, seconds = entry.generation, time.monotonic() - start
    is_our_fault = generation and isinstance(generation.error, GenerationFailed | Unavailable)
    has_failed = is_our_fault or entry.status in (500, 503, "INTERNAL", "UNAVAILABLE")
    if not log.isEnabledFor(level := logging.WARNING if has_failed else logging.INFO):
        return
    method = f"{entry.method} " if entry.method else ""
    fields: dict[str, object] = {
        "route": method + (entry.route or "-"),
        "path": entry.path,
        "status": entry.status,
        "seconds": round(seconds, 3),
    }
    line = f"{method}{entry.path or entry.route or '-'} {entry.status or '-'} in {seconds:.2f} s"
    if generation:
        usage = generation.usage
        outcome = "error" if generation.error else "finished" if generation.is_done else "abandoned"
        cause = _cause(generation.error) if generation.error else entry.cause
        fields |= {"outcome": outcome, "cause": cause}
        fields |= {name: getattr(usage, name) for name in _COUNTS}
        line += f": {usage.prompt_tokens} tokens in, {usage.completion_tokens} out, {outcome}"
        line += f" ({cause})" if cause else ""
    elif entry.cause:
        fields["cause"] = entry.cause
        line += f": {entry.cause}"
    details: dict[str, object] = {}
    if generation and generation.first_token_at is not None:
        details["queue_seconds"] = round(generation.queued_seconds, 3)
        details["first_token_seconds"] = round(generation.first_token_at - start, 3)
    details |= {"reply_id": entry.reply_id, "traceparent": entry.traceparent}
    if said := [f"{key}={value}" for key, value in details.items() if value is not None]:
        line += f"; {' '.join(said)}"
    if not line.isprintable():  # A replica's error may span lines.
        line = line.encode("unicode_escape").decode()
    log.log(level, "%s", line, extra={"fields": fields | details})
