"""What every HTTP request passes through.

All plain ASGI, since Starlette's middleware base class would hide a hang-up.
"""

import re
import uuid
from dataclasses import dataclass

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slipstream_server.auth import check_key
from slipstream_server.errors import Unauthenticated
from slipstream_server.openai.sending import BARE_SEND, error_response
from slipstream_server.options import ServerOptions

# Probes and scrapers have no key, and a browser cannot send one until the docs page has loaded.
OPEN_PATHS = ("/health", "/metrics", "/docs", "/openapi.json")
_SANE_ID = re.compile(rb"[!-~]{1,128}")


def add_middleware(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Wraps the app from outside, so that even its reply to a crash gets these headers."""
    app = _RequireKey(app, options.api_key)
    if options.allowed_origins:  # Before the key is checked, since a preflight never has one.
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    return _RequestId(app)


@dataclass
class _RequireKey:
    app: ASGIApp
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in OPEN_PATHS:
                check_key(self.key, _header(scope, b"authorization"))
        except Unauthenticated as error:
            return await error_response(error)(scope, receive, send)
        await self.app(scope, receive, send)


@dataclass
class _RequestId:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = _header(scope, b"x-request-id")
        identifier = given if _SANE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}".encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                # A new list, since replies may share theirs.
                message["headers"] = [*message["headers"], (b"x-request-id", identifier)]
            await send(message)

        scope[BARE_SEND] = send
        await self.app(scope, receive, send_with_id)


def _header(scope: Scope, name: bytes) -> bytes:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    return headers.get(name, b"")
