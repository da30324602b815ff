"""gRPC's standard health service, which probes and load balancers call without a key."""

from collections.abc import AsyncIterator

import grpc
from grpc_health.v1.health_pb2 import (  # type: ignore[import-untyped]
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
)

from slipstream_server.api.guards.grpc_writer import Context
from slipstream_server.service.service import Service

SERVICES = ("jetstream_proto.Orchestrator", "v1", "grpc.health.v1.Health")
_KNOWN = ("", *SERVICES)  # The empty name means the whole server.


class Health:
    """Asks the service each time, so that it cannot disagree with /health."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in _KNOWN:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"unknown service; there are {', '.join(SERVICES)}"
            )
        return HealthCheckResponse(status=self._status(request.service))

    async def List(self, request: HealthListRequest, context: Context) -> HealthListResponse:
        status = await self.Check(HealthCheckRequest(), context)
        return HealthListResponse(statuses=dict.fromkeys(_KNOWN, status))

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        """Ends as the drain begins, since an open call would hold up shutdown."""
        sent = None
        while True:
            is_last, status = self._service.is_draining, self._status(request.service)
            if status != sent:
                yield HealthCheckResponse(status=(sent := status))
            elif is_last:
                return
            else:
                await self._service.next_change()

    def _status(self, name: str) -> str:
        if name not in _KNOWN:
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._service.problem else "SERVING"
