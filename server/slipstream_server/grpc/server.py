"""JetStream's Orchestrator service."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from slipstream_engine.contract import Sampling
from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc
from slipstream_server.auth import check_key
from slipstream_server.errors import (
    InvalidRequest,
    Overloaded,
    ServiceError,
    Unauthenticated,
    Unavailable,
)
from slipstream_server.generation import Delta, GenerationOptions
from slipstream_server.service import MAX_REQUEST_BYTES, Service

_STATUS = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_LAST_WRITES_SECONDS = 2


class _Orchestrator:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._api_key = api_key
        self._service = service

    async def Decode(
        self, request: pb.DecodeRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        with_text = request.HasField("text_content")
        try:
            check_key(self._api_key, _authorization(context))
            options = _options(request)
            generation = await self._service.generate([await self._prompt(request)], options)
            # A cancellation or a deadline arrives as CancelledError, and closes it too.
            with contextlib.closing(generation):
                async for deltas in generation:
                    await context.write(_response(deltas, options.choices, with_text))
        except ServiceError as error:
            await context.abort(_STATUS.get(type(error), grpc.StatusCode.INTERNAL), str(error))

    async def HealthCheck(
        self, request: pb.HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(is_live=self._service.problem is None)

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


def _authorization(context: "grpc.aio.ServicerContext[Any, Any]") -> bytes:
    values = (value for key, value in context.invocation_metadata() or () if key == "authorization")
    return str(next(values, "")).encode(errors="replace")


def _options(request: pb.DecodeRequest) -> GenerationOptions:
    if request.lora_adapter_id:
        raise InvalidRequest("lora_adapter_id is not supported")
    for field in ("max_tokens", "num_samples"):
        if getattr(request, field) < 0:
            raise InvalidRequest(f"{field} must not be negative")
    return GenerationOptions(
        max_tokens=request.max_tokens or None,
        sampling=Sampling(),  # The protocol has no settings, and JetStream's default is greedy.
        choices=request.num_samples or 1,
    )


def _response(deltas: list[Delta], choices: int, with_text: bool) -> pb.DecodeResponse:
    response = pb.DecodeResponse()
    samples = [response.stream_content.samples.add() for _ in range(choices)]
    for delta in deltas:
        samples[delta.choice].token_ids.extend(delta.tokens)
        if with_text:
            samples[delta.choice].text += delta.text
    return response


@contextlib.asynccontextmanager
async def serve_grpc(service: Service, address: str, api_key: str | None) -> AsyncIterator[None]:
    server = grpc.aio.server(
        options=[
            # By default a second server would share the port in silence.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ]
    )
    pb_grpc.add_OrchestratorServicer_to_server(_Orchestrator(service, api_key), server)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address}; choose another --grpc-port") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(_LAST_WRITES_SECONDS)
