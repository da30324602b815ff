"""The ways in which a request can fail. Each front end maps them to its own codes."""

import re


class ServiceError(Exception):
    """The message is for the client, and names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(_printable(message, 1000))


class InvalidRequest(ServiceError):
    """The message may quote the request, so the log gets only the other three. `reason` is for the
    log alone, and must hold none of the client's text."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.param = param and _printable(param, 200)
        self.code = code


class Unauthenticated(ServiceError):
    """The API key is missing or wrong."""


class Overloaded(ServiceError):
    """The queue is full. The same request may succeed later."""


class TimedOut(ServiceError):
    """The client took too long to send its request."""


class NotReading(ServiceError):
    """The client has fallen too far behind its stream."""

    @classmethod
    def for_seconds(cls, seconds: float) -> "NotReading":
        return cls(f"the client read nothing for {seconds:g} s (--send-timeout)")


class Unavailable(ServiceError):
    """The server is shutting down, or no replica can take the request."""


class GenerationFailed(ServiceError):
    """The request was accepted, and could not be finished."""


def without_local_paths(text: str) -> str:
    """For a cause that a client is told, which may name where the server keeps its files."""
    return re.sub(r"(?<![\w:/.-])/[^\s]*[^\s).,:;'\"]", "PATH", text)


def _printable(text: str, length: int) -> str:
    """Shortens and escapes a text, since it may quote a huge request or a lone surrogate."""
    cut = text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"
    return cut.encode(errors="backslashreplace").decode()
