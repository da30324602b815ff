"""Logs one line for each request, as it ends."""

import contextlib
import contextvars
import logging
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from slipstream_server.errors import GenerationFailed, InvalidRequest, ServiceError, Unavailable
from slipstream_server.service.generation import Generation
from slipstream_server.telemetry import logs

log = logging.getLogger(logs.REQUEST_LOGGER)

_VALID_ID = re.compile(r"[!-~]{1,128}")


@dataclass
class LogEntry:
    id: str
    route: str  # One of the server's routes, and never text from the client.
    status: int | str | None = None  # None if the client left before one was sent.
    generation: Generation | None = None
    cause: str | None = None  # Why the request was refused.

    def record_error(self, error: ServiceError) -> None:
        """Records the final error. A client's error may quote the request, so log only its code."""
        self.cause = self.cause or (error.code if isinstance(error, InvalidRequest) else str(error))
        if self.generation and not self.generation.is_done:
            self.generation.fail(error)


_current = contextvars.ContextVar[LogEntry | None]("entry", default=None)


@contextlib.contextmanager
def logged(given_id: str, route: str, *, quiet: bool) -> Iterator[LogEntry]:
    """`quiet` is for probes, whose lines would flood the log."""
    entry = LogEntry(
        given_id if _VALID_ID.fullmatch(given_id) else f"req_{uuid.uuid4().hex}", route
    )
    start = time.monotonic()
    entry_token, id_token = _current.set(entry), logs.request_id.set(entry.id)
    try:
        yield entry
    finally:
        if not quiet:
            _write(entry, time.monotonic() - start)
        _current.reset(entry_token)
        logs.request_id.reset(id_token)


def attach(generation: Generation) -> None:
    if entry := _current.get():
        entry.generation = generation


def as_service_error(error: Exception) -> ServiceError:
    """Records the error that ends a request. An unexpected one is logged without its message."""
    if isinstance(error, ServiceError):
        # Their tracebacks hold the request in cycles that only a full collection would free.
        error.__cause__ = error.__context__ = None
        if entry := _current.get():
            entry.record_error(error)
        return error.with_traceback(None)
    log.error("A request met a fault in the server: %s", logs.without_message(error))
    return GenerationFailed(f"the server met a fault of its own ({type(error).__name__})")


def _write(entry: LogEntry, seconds: float) -> None:
    generation = entry.generation
    is_our_fault = generation and isinstance(generation.error, GenerationFailed | Unavailable)
    has_failed = is_our_fault or entry.status in (500, 503, "INTERNAL", "UNAVAILABLE")
    if not log.isEnabledFor(level := logging.WARNING if has_failed else logging.INFO):
        return
    fields: dict[str, object] = {
        "route": entry.route,
        "status": entry.status,
        "seconds": round(seconds, 3),
    }
    line = f"{entry.route} {entry.status or '-'} in {seconds:.2f} s"
    if generation:
        usage = generation.usage
        outcome = "error" if generation.error else "finished" if generation.is_done else "abandoned"
        # Another error's message may quote the request.
        cause = generation.error and (
            str(generation.error) if is_our_fault else type(generation.error).__name__
        )
        fields |= {"outcome": outcome, "cause": cause, **vars(usage)}
        line += f": {usage.prompt_tokens} tokens in, {usage.completion_tokens} out, {outcome}"
        line += f" ({cause})" if cause else ""
    elif entry.cause:
        fields["cause"] = entry.cause
        line += f": {entry.cause}"
    log.log(level, "%s", line, extra={"fields": fields})
