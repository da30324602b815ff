"""The gRPC server, and JetStream's Orchestrator service on it."""

import contextlib
import json
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc  # type: ignore[import-untyped]

from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc
from slipstream_protos import multi_lora_pb2_grpc
from slipstream_server.api.description import Description
from slipstream_server.api.grpc.adapters import AdapterManager
from slipstream_server.api.grpc.health import SERVICES, Health
from slipstream_server.api.grpc.messages import read_options, responses
from slipstream_server.api.guards.grpc_reflection import add_reflection
from slipstream_server.api.guards.grpc_server import create_server
from slipstream_server.api.guards.grpc_writer import Context
from slipstream_server.api.tls import read_key_and_chain
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.adapter_loader import AdapterLoader
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import request_size

_LAST_WRITES_SECONDS = 2


class _Orchestrator:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._description = Description(service, options)
        self._service = service

    async def Decode(
        self, request: pb.DecodeRequest, context: Context
    ) -> AsyncIterator[pb.DecodeResponse]:
        service = self._service
        service.check_room()
        service.adapters.pick(model := request.lora_adapter_id, "lora_adapter_id")
        with service.pending.track() as hold:
            hold(request_size.get())
            options = await service.threads.run(
                read_options, request, service.defaults, service.caps
            )
            prompt = await self._prompt(request)
            generation = await service.generate([prompt], options, model)
            # A cancellation or a deadline arrives as CancelledError, and closes it too.
            with contextlib.closing(generation):
                with_text = request.HasField("text_content")
                async for response in responses(generation, prompt, with_text, service.threads):
                    yield response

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
            raise InvalidRequest(
                "the request has neither text_content nor token_content", param="content"
            )
        bos = self._service.tokenizer.bos_id
        if request.has_bos or bos is None or not ids or ids[0] == bos:
            return ids
        return [bos, *ids]


@contextlib.asynccontextmanager
async def serve_grpc(
    service: Service,
    address: str,
    options: ServerOptions,
    loader: AdapterLoader | None,
    *,
    shared: bool,
) -> AsyncIterator[None]:
    server = create_server(options, service.metrics, int(address.rpartition(":")[2]), shared=shared)
    pb_grpc.add_OrchestratorServicer_to_server(_Orchestrator(service, options), server)
    multi_lora_pb2_grpc.add_v1Servicer_to_server(AdapterManager(service, loader), server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(service), server)
    add_reflection(server, SERVICES)
    try:
        if key_and_chain := read_key_and_chain(options):
            server.add_secure_port(address, grpc.ssl_server_credentials([key_and_chain]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address}; choose another --grpc-port") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(_LAST_WRITES_SECONDS)
