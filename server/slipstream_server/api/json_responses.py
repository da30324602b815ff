"""JSON responses, and errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from slipstream_server.errors import (
    InvalidRequest,
    NotReading,
    Overloaded,
    ServiceError,
    Unauthenticated,
    Unavailable,
)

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
) -> dict[str, Any]:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: ServiceError) -> Response:
    if isinstance(error, InvalidRequest):
        status = _STATUS_OF_CODE.get(error.code or "", 400)
        return json_response(error_json(str(error), status, error.param, error.code), status)
    if isinstance(error, Unauthenticated):
        content = error_json(str(error), 401, code="invalid_api_key")
        return json_response(content, 401, {"WWW-Authenticate": "Bearer"})
    if isinstance(error, Overloaded | NotReading):
        return json_response(error_json(str(error), 429), 429, {"Retry-After": "1"})
    if isinstance(error, Unavailable):
        return json_response(error_json(str(error), 503), 503, {"Retry-After": "5"})
    return json_response(error_json(str(error), 500), 500)
