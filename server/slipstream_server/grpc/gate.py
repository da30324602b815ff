"""What every gRPC call passes through: the key, the time to send it, its status and the log."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from slipstream_server.auth import check_key
from slipstream_server.errors import (
    InvalidRequest,
    NotReading,
    Overloaded,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from slipstream_server.grpc.health import Context
from slipstream_server.offload import note_request_size
from slipstream_server.options import ServerOptions
from slipstream_server.request_log import as_service_error, logged

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_OPEN = ("/grpc.health.v1.Health/", "/jetstream_proto.Orchestrator/HealthCheck")
_STATUS = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    NotReading: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_STATUS_SECONDS = 1  # A status waits behind whatever the client has not read.


class Gate(grpc.aio.ServerInterceptor):
    """Serves every method as one that streams both ways, which is the same on the wire.

    The library would otherwise wait for a request without limit, read it before the key is
    checked, and call a malformed one a fault of the server's.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._open = Counter[bool]()  # By whether they are probes, which need no key.

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        if (handler := await continuation(handler_call_details)) is None:
            return None
        return grpc.stream_stream_rpc_method_handler(
            functools.partial(self._serve, handler_call_details.method, handler),
            response_serializer=handler.response_serializer,
        )

    async def _serve(self, method: str, handler: Any, _: object, context: Context) -> None:
        metadata = {each[0]: each[1] for each in context.invocation_metadata() or ()}
        is_probe = method.startswith(_OPEN)
        with logged(str(metadata.get("x-request-id", "")), method, quiet=is_probe) as entry:
            context.set_trailing_metadata([("x-request-id", entry.id)])
            self._open[is_probe] += 1
            try:
                self._admit(str(metadata.get("authorization", "")), is_probe)
                await self._call(handler, context)
                entry.status = "OK"
            except (grpc.aio.AbortError, grpc.aio.InternalError):
                raise  # The call has its status, or its client has gone.
            except Exception as raised:
                error = as_service_error(raised)
                known = (code for kind, code in _STATUS.items() if isinstance(error, kind))
                status = next(known, grpc.StatusCode.INTERNAL)
                entry.status = status.name
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_STATUS_SECONDS):
                        await context.abort(status, _short(str(error)))
            finally:
                self._open[is_probe] -= 1

    def _admit(self, authorization: str, is_probe: bool) -> None:
        if not is_probe:
            check_key(self._options.api_key, authorization.encode(errors="replace"))
        if self._open[is_probe] > (limit := self._options.max_connections):
            raise Overloaded(f"{limit} calls are open, which is the limit (--max-connections)")

    async def _call(self, handler: Any, context: Context) -> None:
        if handler.request_streaming:  # Only reflection is such.

            async def requests() -> Any:
                while (request := await self._read(handler, context)) is not None:
                    yield request

            async for response in handler.stream_stream(requests(), context):
                await context.write(response)
        elif (request := await self._read(handler, context)) is None:
            raise InvalidRequest("the call has no request")
        elif handler.response_streaming:
            await handler.unary_stream(request, context)
        else:
            await context.write(await handler.unary_unary(request, context))

    async def _read(self, handler: Any, context: Context) -> Any:
        seconds = self._options.receive_timeout
        try:
            async with asyncio.timeout(seconds):
                raw = await context.read()
            if not isinstance(raw, bytes):
                return None
            note_request_size(len(raw))
            return handler.request_deserializer(raw)
        except TimeoutError:
            late = f"the request did not arrive in {seconds:g} seconds (--receive-timeout)"
            raise TimedOut(late) from None
        except DecodeError as error:
            raise InvalidRequest(f"the request is not a valid message: {error}") from None


def _short(details: str) -> str:
    """Escaped, it must fit the 8 KB of metadata that clients take."""
    return details.encode()[:2000].decode(errors="ignore")
