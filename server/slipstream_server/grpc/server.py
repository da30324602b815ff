"""The gRPC server, and JetStream's Orchestrator service on it."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc  # type: ignore[import-untyped]

from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc
from slipstream_server.auth import check_key
from slipstream_server.description import describe_model
from slipstream_server.errors import (
    InvalidRequest,
    Overloaded,
    ServiceError,
    Unauthenticated,
    Unavailable,
)
from slipstream_server.grpc.health import SERVICES, Context, Health
from slipstream_server.grpc.messages import read_options, responses
from slipstream_server.grpc.reflection import add_reflection
from slipstream_server.options import ServerOptions
from slipstream_server.service import MAX_REQUEST_BYTES, Service

_STATUS = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_LAST_WRITES_SECONDS = 2


class _Orchestrator:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._api_key = options.api_key
        self._description = json.dumps(describe_model(service, options))
        self._service = service

    async def Decode(self, request: pb.DecodeRequest, context: Context) -> None:
        try:
            check_key(self._api_key, _authorization(context))
            # A large schema would hold up the other streams.
            options = await asyncio.to_thread(read_options, request)
            prompt = await self._prompt(request)
            generation = await self._service.generate([prompt], options)
            # A cancellation or a deadline arrives as CancelledError, and closes it too.
            with contextlib.closing(generation):
                with_text = request.HasField("text_content")
                async for response in responses(generation, prompt, with_text):
                    await context.write(response)
        except ServiceError as error:
            await context.abort(_STATUS.get(type(error), grpc.StatusCode.INTERNAL), str(error))

    async def HealthCheck(
        self, request: pb.HealthCheckRequest, context: Context
    ) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(is_live=self._service.problem is None)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        try:
            check_key(self._api_key, _authorization(context))
        except Unauthenticated as error:
            await context.abort(_STATUS[Unauthenticated], str(error))
        return pb.DescribeResponse(model_json=self._description)

    async def _prompt(self, request: pb.DecodeRequest) -> list[int]:
        if request.HasField("text_content"):
            ids = await self._service.encode(request.text_content.text, add_special_tokens=False)
        elif request.HasField("token_content"):
            ids = list(request.token_content.token_ids)
        else:
            raise InvalidRequest("the request has neither text_content nor token_content")
        bos = self._service.tokenizer.bos_id
        if request.has_bos or bos is None or not ids or ids[0] == bos:
            return ids
        return [bos, *ids]


def _authorization(context: Context) -> bytes:
    values = (value for key, value in context.invocation_metadata() or () if key == "authorization")
    return str(next(values, "")).encode(errors="replace")


@contextlib.asynccontextmanager
async def serve_grpc(
    service: Service, address: str, options: ServerOptions, *, shared: bool
) -> AsyncIterator[None]:
    server = grpc.aio.server(
        options=[
            # By default a second server would share the port in silence.
            ("grpc.so_reuseport", int(shared)),
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ]
    )
    pb_grpc.add_OrchestratorServicer_to_server(_Orchestrator(service, options), server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(service), server)
    add_reflection(server, SERVICES)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address}; choose another --grpc-port") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(_LAST_WRITES_SECONDS)
