"""gRPC's standard health service, which probes and load balancers call without a key."""

import asyncio
from typing import Any, TypeAlias

import grpc
from grpc_health.v1.health_pb2 import (  # type: ignore[import-untyped]
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
)

from slipstream_server.service import Service

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

SERVICES = ("jetstream_proto.Orchestrator", "grpc.health.v1.Health")
_KNOWN = ("", *SERVICES)  # The empty name means the whole server.
_POLL_SECONDS = 0.1


class Health:
    """Asks the service each time, so that it cannot disagree with /health."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in _KNOWN:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"unknown service; there are {' and '.join(SERVICES)}"
            )
        return HealthCheckResponse(status="NOT_SERVING" if self._service.problem else "SERVING")

    async def List(self, request: HealthListRequest, context: Context) -> HealthListResponse:
        status = await self.Check(HealthCheckRequest(), context)
        return HealthListResponse(statuses=dict.fromkeys(_KNOWN, status))

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        """Ends when serving does: that is final, and an open call would hold up shutdown."""
        known = request.service in _KNOWN
        if not known:
            await context.write(HealthCheckResponse(status="SERVICE_UNKNOWN"))
        elif not self._service.problem:
            await context.write(HealthCheckResponse(status="SERVING"))
        while not self._service.problem:
            await asyncio.sleep(_POLL_SECONDS)
        if known:
            await context.write(HealthCheckResponse(status="NOT_SERVING"))
