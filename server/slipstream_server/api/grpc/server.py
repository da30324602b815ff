"""The gRPC server, and JetStream's Orchestrator service on it."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc  # type: ignore[import-untyped]

from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc
from slipstream_server.api.description import Description
from slipstream_server.api.grpc.gate import Gate
from slipstream_server.api.grpc.health import SERVICES, Context, Health
from slipstream_server.api.grpc.messages import read_options, responses
from slipstream_server.api.grpc.reflection import add_reflection
from slipstream_server.api.tls import read_identity
from slipstream_server.config.options import KEEP_ALIVE_SECONDS, ServerOptions
from slipstream_server.errors import InvalidRequest, NotReading
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import request_size

_LAST_WRITES_SECONDS = 2
_LARGEST_OPTION = 2**31 - 1


class _Orchestrator:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._description = Description(service, options)
        self._service = service

    async def Decode(self, request: pb.DecodeRequest, context: Context) -> None:
        service = self._service
        service.check_room()
        with service.pending.holding() as hold:
            hold(request_size.get())
            options = await service.threads.run(
                read_options, request, service.defaults, service.caps
            )
            prompt = await self._prompt(request)
            # A cancellation or a deadline arrives as CancelledError, and closes it too.
            with contextlib.closing(await service.generate([prompt], options)) as generation:
                with_text = request.HasField("text_content")
                messages = responses(generation, prompt, with_text, service.threads)
                try:
                    await _write_all(context, messages, service.caps.send_timeout)
                except NotReading as error:
                    generation.fail(error)
                    raise

    async def HealthCheck(
        self, request: pb.HealthCheckRequest, context: Context
    ) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(is_live=self._service.problem is None)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        return pb.DescribeResponse(model_json=json.dumps(self._description.of_model()))

    async def _prompt(self, request: pb.DecodeRequest) -> list[int]:
        if request.HasField("text_content"):
            ids = await self._service.inputs.encode(
                request.text_content.text, add_special_tokens=False
            )
        elif request.HasField("token_content"):
            self._service.inputs.check_length(len(request.token_content.token_ids))
            ids = list(request.token_content.token_ids)
        else:
            raise InvalidRequest("the request has neither text_content nor token_content")
        bos = self._service.tokenizer.bos_id
        if request.has_bos or bos is None or not ids or ids[0] == bos:
            return ids
        return [bos, *ids]


async def _write_all(
    context: Context, messages: AsyncIterator[pb.DecodeResponse], patience: float
) -> None:
    """One timer serves all the writes, since one for each would show in a token's cost."""
    loop, due = asyncio.get_running_loop(), math.inf
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := due - time.monotonic()) > 0:
            timer = loop.call_later(min(left, patience), check)
        else:
            limit.reschedule(loop.time())

    timer = loop.call_later(patience, check)
    try:
        async with asyncio.timeout(None) as limit:
            async for message in messages:
                due = time.monotonic() + patience
                await context.write(message)
                due = math.inf
    except TimeoutError:
        raise NotReading.for_seconds(patience) from None
    finally:
        timer.cancel()


@contextlib.asynccontextmanager
async def serve_grpc(
    service: Service, address: str, options: ServerOptions, *, shared: bool
) -> AsyncIterator[None]:
    settings = {
        "grpc.so_reuseport": int(shared),  # By default a second server would share it in silence.
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.max_allowed_incoming_connections": options.max_connections,
        "grpc.server_handshake_timeout_ms": 1000 * options.receive_timeout,
        "grpc.max_connection_idle_ms": 1000 * KEEP_ALIVE_SECONDS,
    }
    server = grpc.aio.server(
        interceptors=[Gate(options)],
        options=[(name, int(min(x, _LARGEST_OPTION))) for name, x in settings.items()],
    )
    pb_grpc.add_OrchestratorServicer_to_server(_Orchestrator(service, options), server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(service), server)
    add_reflection(server, SERVICES)
    try:
        if identity := read_identity(options):
            server.add_secure_port(address, grpc.ssl_server_credentials([identity]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address}; choose another --grpc-port") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(_LAST_WRITES_SECONDS)
