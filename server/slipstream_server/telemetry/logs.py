"""Text and JSON logs. A line about a request carries the request's id, and never its text."""

import contextvars
import datetime
import json
import logging
import traceback

from slipstream_engine.platform.progress import log_to_stderr
from slipstream_server.config.options import LogFormat

REQUEST_LOGGER = "slipstream_server.requests"
request_id = contextvars.ContextVar[str | None]("request_id", default=None)


def start_logging(
    log_format: LogFormat, level: int = logging.INFO, *, requests: bool = False
) -> None:
    log_to_stderr(level)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.captureWarnings(True)
    logging.getLogger(REQUEST_LOGGER).setLevel(logging.INFO if requests else logging.WARNING)
    # Uvicorn warns of each malformed request, so any client could fill the log.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)


def without_message(error: BaseException) -> str:
    """A traceback that cannot quote a prompt, as an exception's own message may."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}".strip()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        owner = f"[{found}] " if (found := request_id.get()) else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {owner}{super().format(record)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "severity": record.levelname,  # The key that Cloud Logging reads.
            "logger": record.name,
            "pid": record.process,
            "message": super().format(record),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})
