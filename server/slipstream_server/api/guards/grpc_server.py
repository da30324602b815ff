"""A gRPC server with limits, whose interceptor checks the key, sets the status and logs calls."""

import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from slipstream_server.api.auth import check_key
from slipstream_server.api.guards.grpc_messages import IncomingMessages
from slipstream_server.api.guards.grpc_strangers import Strangers
from slipstream_server.api.guards.grpc_unread import UnreadCalls
from slipstream_server.api.guards.grpc_writer import Context, Writer
from slipstream_server.config.options import KEEP_ALIVE_SECONDS, ServerOptions
from slipstream_server.errors import (
    InvalidRequest,
    NotReading,
    Overloaded,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from slipstream_server.service.request_log import as_service_error, logged
from slipstream_server.service.thread_pool import request_size
from slipstream_server.telemetry.metrics import FrontEndMetrics

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_OPEN = ("/grpc.health.v1.Health/", "/jetstream_proto.Orchestrator/HealthCheck")
_DECODE = "/jetstream_proto.Orchestrator/Decode"
_SMALL_BYTES = 4096
_STATUS = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    NotReading: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_PING_SECONDS = 10
_SHORTEST_PING_TIMEOUT = 20  # This is grpcio's default.
_LARGEST_OPTION = 2**31 - 1


def create_server(
    options: ServerOptions, metrics: FrontEndMetrics, port: int, *, shared: bool
) -> grpc.aio.Server:
    ping_timeout = max(options.send_timeout, _SHORTEST_PING_TIMEOUT)
    # grpcio cannot close only the idle connections of strangers, or only those whose place is
    # needed. A client is told of the closing, and connects again for its next call.
    idle_timeout = options.receive_timeout if options.api_key else KEEP_ALIVE_SECONDS
    settings = {
        "grpc.so_reuseport": int(shared),  # By default, servers silently share a port.
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.max_allowed_incoming_connections": options.max_connections,
        "grpc.server_handshake_timeout_ms": 1000 * options.receive_timeout,
        "grpc.max_connection_idle_ms": 1000 * idle_timeout,
        # Pings keep a proxy from closing a call that waits, and find a client that has vanished.
        "grpc.keepalive_time_ms": 1000 * _PING_SECONDS,
        "grpc.keepalive_timeout_ms": 1000 * ping_timeout,
        "grpc.http2.ping_timeout_ms": 1000 * ping_timeout,
        "grpc.http2.max_ping_strikes": 0,  # By default, a client's own pings get it cut off.
    }
    return grpc.aio.server(
        interceptors=[_Interceptor(options, metrics, port)],
        options=[(name, int(min(x, _LARGEST_OPTION))) for name, x in settings.items()],
    )


class _Interceptor(grpc.aio.ServerInterceptor):
    """Serves every method as one that streams both ways, which is the same on the wire.

    grpcio would otherwise wait for a request without limit, read it before the key is
    checked, and report a malformed request as an internal error.
    """

    def __init__(self, options: ServerOptions, metrics: FrontEndMetrics, port: int) -> None:
        self._options, self._metrics = options, metrics
        self._incoming = IncomingMessages(options)
        self._strangers = Strangers(options.receive_timeout)
        self._unread = UnreadCalls(port, options.max_pending_bytes // 4)
        self._open = Counter[str]()  # By method, so keyless calls cannot shut out the others.

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        if (handler := await continuation(handler_call_details)) is None:
            self._log_unknown(handler_call_details)
            return None
        return grpc.stream_stream_rpc_method_handler(
            functools.partial(self._serve, handler_call_details.method, handler)
        )

    def _log_unknown(self, details: grpc.HandlerCallDetails) -> None:
        metadata, key = _as_dict(details.invocation_metadata), self._options.api_key
        with logged(metadata.get("x-request-id", ""), None, self._metrics) as entry:
            entry.status, entry.cause = "UNIMPLEMENTED", "there is no such method"
            if self._has_key(metadata):  # A stranger's words stay out of the log.
                entry.record_path(details.method.encode(errors="replace"), key)

    async def _serve(self, method: str, handler: Any, _: object, context: Context) -> None:
        writer = Writer(context, self._options.send_timeout)
        if not (failure := await self._answer(method, handler, context, writer)):
            return
        # The status may wait for ever, so by now nothing else of the request is kept.
        if writer.unread_bytes is None:
            return await writer.abort(*failure)
        with self._unread.holding(context.peer(), writer.unread_bytes):
            if not self._has_key(_as_dict(context.invocation_metadata())):
                self._unread.disconnect(context.peer())  # With a call open, it is never idle.
            await writer.abort(*failure)

    async def _answer(
        self, method: str, handler: Any, context: Context, writer: Writer
    ) -> tuple[grpc.StatusCode, str] | None:
        """Returns the status and its details, if the call has failed."""
        metadata, is_probe = _as_dict(context.invocation_metadata()), method.startswith(_OPEN)
        given_id, trace = metadata.get("x-request-id", ""), metadata.get("traceparent", "")
        with logged(given_id, None, self._metrics, quiet=is_probe, traceparent=trace) as entry:
            entry.route = method
            context.set_trailing_metadata([("x-request-id", entry.id)])
            self._open[method] += 1
            try:
                if not is_probe:
                    self._check_key(metadata)
                if self._open[method] > (limit := self._options.max_connections):
                    raise Overloaded(
                        f"{limit} calls are open, which is the limit (--max-connections)"
                    )
                has_key = not is_probe or self._has_key(metadata)
                replies = await self._call(method, handler, context)
                async with self._strangers.limit(context, has_key), contextlib.aclosing(replies):
                    await writer.write_all(replies)
                entry.status = "OK"
                return None
            except (grpc.aio.AbortError, grpc.aio.InternalError):
                raise  # The call has its status, or its client has gone.
            except Exception as raised:
                error = as_service_error(raised)
                known = (code for kind, code in _STATUS.items() if isinstance(error, kind))
                status = next(known, grpc.StatusCode.INTERNAL)
                entry.status = status.name
                return status, str(error)
            finally:
                self._open[method] -= 1

    def _check_key(self, metadata: dict[str, str]) -> None:
        given = metadata.get("authorization", "")
        check_key(self._options.api_key, given.encode(errors="replace"))

    def _has_key(self, metadata: dict[str, str]) -> bool:
        try:
            self._check_key(metadata)
        except Unauthenticated:
            return False
        return True

    async def _call(self, method: str, handler: Any, context: Context) -> Any:
        """Returns a generator of the replies."""

        async def requests() -> Any:
            while (request := await self._read(method, handler, context)) is not None:
                yield request

        async def only_reply(request: Any) -> Any:
            yield await handler.unary_unary(request, context)

        if handler.request_streaming:  # Only reflection streams its requests.
            return handler.stream_stream(requests(), context)
        if (request := await self._read(method, handler, context)) is None:
            # grpcio itself refuses a message that is too large, and then shows us no message.
            raise InvalidRequest("the call has no request", code="request_missing_or_too_large")
        if handler.response_streaming:
            return handler.unary_stream(request, context)
        return only_reply(request)

    async def _read(self, method: str, handler: Any, context: Context) -> Any:
        async with self._incoming.receiving():
            raw = await context.read()
        if not isinstance(raw, bytes):
            return None
        if len(raw) > _SMALL_BYTES and method != _DECODE:
            raise InvalidRequest(
                f"this method takes no more than {_SMALL_BYTES} bytes", code="request_too_large"
            )
        request_size.set(len(raw))
        try:
            return handler.request_deserializer(raw)
        except DecodeError as error:
            raise InvalidRequest(
                f"the request is not a valid message: {error}", code="invalid_message"
            ) from None


def _as_dict(metadata: Any) -> dict[str, str]:
    """Only a key that ends in -bin has bytes for a value, and we read none of those."""
    return {each[0]: each[1] for each in metadata or ()}
