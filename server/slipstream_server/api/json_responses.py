"""JSON responses, and errors in the shape of the API that was called."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slipstream_server.errors import (
    InvalidRequest,
    NotReading,
    Overloaded,
    ServiceError,
    Unauthenticated,
    Unavailable,
)
from slipstream_server.telemetry import logs

Json = dict[str, Any]

MESSAGES_PATH = "/v1/messages"  # Anthropic's routes start with it.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STATUS_OF_CODE = {
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "adapter_not_found": 404,
    "model_not_found": 404,
    "request_too_large": 413,
}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_json(
    message: str, status: int, param: str | None = None, code: str | None = None
) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ErrorResponse(Response):
    """Its `body` has OpenAI's shape, until it is sent in answer to one of Anthropic's routes."""

    def __init__(
        self,
        message: str,
        status: int,
        headers: Mapping[str, str] | None = None,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        self._message, self._param, self._code = message, param, code
        self.status_code = status
        super().__init__(msgspec.json.encode(self.content()), status, headers, "application/json")

    def content(self, path: str = "") -> Json:
        message, status = self._message, self.status_code
        if not path.startswith(MESSAGES_PATH):
            return error_json(message, status, self._param, self._code)
        if self._code == "context_length_exceeded":  # Agents compact their history on these words.
            message = f"prompt is too long: {message}"
        error = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
        return {"type": "error", "error": error, "request_id": logs.request_id.get()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(MESSAGES_PATH):
            self.body = msgspec.json.encode(self.content(scope["path"]))
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def error_response(error: ServiceError) -> ErrorResponse:
    if isinstance(error, InvalidRequest):
        status = _STATUS_OF_CODE.get(error.code or "", 400)
        return ErrorResponse(str(error), status, param=error.param, code=error.code)
    if isinstance(error, Unauthenticated):
        return ErrorResponse(
            str(error), 401, {"WWW-Authenticate": "Bearer"}, code="invalid_api_key"
        )
    if isinstance(error, Overloaded | NotReading):
        return ErrorResponse(str(error), 429, {"Retry-After": "1"})
    if isinstance(error, Unavailable):
        return ErrorResponse(str(error), 503, {"Retry-After": "5"})
    return ErrorResponse(str(error), 500)
