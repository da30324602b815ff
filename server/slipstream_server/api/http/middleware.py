"""The middleware that every HTTP request passes through.

It is all plain ASGI, since Starlette's middleware base class would hide a client's disconnect.
"""

import asyncio
import base64
import contextlib
import http.client
from collections.abc import Collection
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slipstream_server.api.auth import check_key
from slipstream_server.api.guards.http_connection import ENTRY, IS_SURPLUS
from slipstream_server.api.json_responses import MESSAGES_PATH, error_response
from slipstream_server.api.origins import check_site
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest, Overloaded, Unauthenticated, Unavailable
from slipstream_server.service.pending import PendingRequests
from slipstream_server.service.request_log import LogEntry, as_service_error, logged
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import LARGE_BYTES
from slipstream_server.telemetry.metrics import FrontEndMetrics

OPEN_PATHS = ("/health", "/livez", "/readyz", "/metrics")  # Probes and scrapers have no key.
_GENERATING_PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    MESSAGES_PATH,
)
HOLD = "slipstream.hold"  # The scope's key for the function that `PendingRequests.track` yields.
# A browser can only ask its user for a password. It would then add that to any site's requests,
# so the routes that do work never take the key in this form.
_PAGES = ("/docs", "/openapi.json")


def add_middleware(routed: Starlette, options: ServerOptions, service: Service) -> ASGIApp:
    """Wraps the app from outside, so that even its reply to a crash gets these headers."""
    app: ASGIApp = _CheckKey(_CheckRoom(_TrackPending(routed, service.pending), service), options)
    if options.allowed_origins:  # Before the key is checked, since a preflight never has one.
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    paths = {route.path for route in routed.routes if isinstance(route, Route)}
    return _LogRequest(_CheckSite(app, options), paths, service.metrics, options.api_key)


def has_key(scope: Scope, options: ServerOptions) -> bool:
    """Lets a route that needs no key give more detail to a client that has the key."""
    try:
        _check_keys(scope, options.api_key, _header(scope, b"authorization"))
    except Unauthenticated:
        return False
    return True


@dataclass
class _CheckSite:
    app: ASGIApp
    options: ServerOptions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            check_site(self.options, headers.get("host", ""), headers.get("origin"))
        except InvalidRequest as error:
            return await error_response(as_service_error(error))(scope, receive, send)
        await self.app(scope, receive, send)


@dataclass
class _CheckKey:
    app: ASGIApp
    options: ServerOptions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, given = scope["path"], _header(scope, b"authorization")
        try:
            if path not in OPEN_PATHS:
                _check_keys(
                    scope, self.options.api_key, _as_bearer(given) if path in _PAGES else given
                )
                if IS_SURPLUS in scope:
                    raise Overloaded(
                        f"{self.options.max_connections} connections are open, which is the "
                        "limit (--max-connections); try again shortly"
                    )
        except (Unauthenticated, Overloaded) as error:
            response = error_response(as_service_error(error))
            if path in _PAGES and isinstance(error, Unauthenticated):
                response.headers["WWW-Authenticate"] = 'Basic realm="The API key is the password"'
            return await response(scope, receive, send)
        await self.app(scope, receive, send)


@dataclass
class _CheckRoom:
    """Refuses before routing or reading a body, since refusals take the CPU from real work."""

    app: ASGIApp
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["method"] == "POST" and scope["path"] in _GENERATING_PATHS:
                self.service.check_room()
        except (Overloaded, Unavailable) as error:
            return await error_response(as_service_error(error))(scope, receive, send)
        await self.app(scope, receive, send)


@dataclass
class _TrackPending:
    """Counts a request as pending until its reply has gone out."""

    app: ASGIApp
    pending: PendingRequests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS:
            return await self.app(scope, receive, send)
        is_refused = False

        async def send_held(message: Message) -> None:
            nonlocal is_refused
            if message["type"] == "http.response.start":
                try:
                    scope[HOLD](int(dict(message["headers"]).get(b"content-length", 0)))
                except Overloaded as error:
                    is_refused = True
                    await error_response(as_service_error(error))(scope, receive, send)
            if is_refused:
                return
            # Send a large body in parts. All at once, it would vanish into TLS's buffer, where the
            # send timeout cannot see whether the client is reading.
            body, at = message.get("body", b""), 0
            while len(body) - at > LARGE_BYTES:
                await send(
                    {**message, "body": body[at : (at := at + LARGE_BYTES)], "more_body": True}
                )
            await send({**message, "body": body[at:]} if at else message)

        with self.pending.track() as scope[HOLD]:
            await self.app(scope, receive, send_held)


@dataclass
class _LogRequest:
    app: ASGIApp
    paths: Collection[str]
    metrics: FrontEndMetrics
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, is_probe = _header(scope, b"x-request-id"), scope["path"] in OPEN_PATHS
        trace = _header(scope, b"traceparent").decode("latin-1")
        with logged(
            given.decode("latin-1"),
            scope["method"],
            self.metrics,
            quiet=is_probe,
            traceparent=trace,
        ) as entry:

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    entry.status = entry.status or message["status"]
                    # A new list, since replies may share theirs.
                    message["headers"] = [*message["headers"], (b"x-request-id", entry.id.encode())]
                    if scope["path"].startswith(MESSAGES_PATH):
                        message["headers"].append((b"request-id", entry.id.encode()))
                await send(message)

            scope[ENTRY] = entry
            try:
                # The app has answered and logged a crash. uvicorn would log its message too.
                with contextlib.suppress(Exception):
                    await self.app(scope, receive, send_with_id)
            except asyncio.CancelledError:  # At the end of a drain. uvicorn would answer 500.
                entry.record_error(
                    error := Unavailable("the server shut down before the request finished")
                )
                if not entry.status:
                    await error_response(error)(scope, receive, send_with_id)
            finally:
                self._describe(entry, scope)

    def _describe(self, entry: LogEntry, scope: Scope) -> None:
        # A request that was refused early has not been routed.
        path = scope["path"]
        entry.route = path if path in self.paths else getattr(scope.get("route"), "path", None)
        if isinstance(entry.status, int) and entry.status >= 300:
            entry.cause = entry.cause or http.client.responses.get(entry.status, "").lower()
            if entry.status in (307, 404) and entry.route != path:
                entry.record_path(scope["raw_path"], self.api_key)


def _check_keys(scope: Scope, key: str | None, authorization: bytes) -> None:
    """Anthropic's clients send x-api-key, and some send both headers with the key in only one."""
    try:
        check_key(key, authorization)
    except Unauthenticated:
        if not (other := _header(scope, b"x-api-key")):
            raise
        check_key(key, b"Bearer " + other)


def _as_bearer(authorization: bytes) -> bytes:
    scheme, _, credentials = authorization.partition(b" ")
    with contextlib.suppress(ValueError):
        if scheme.lower() == b"basic":
            return b"Bearer " + base64.b64decode(credentials).partition(b":")[2]
    return authorization


def _header(scope: Scope, name: bytes) -> bytes:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    return headers.get(name, b"")
