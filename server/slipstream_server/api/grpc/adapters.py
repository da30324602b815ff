"""JetStream's service that manages LoRA adapters. A refusal is a reply, and not a gRPC error."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from slipstream_protos import multi_lora_pb2 as pb
from slipstream_server.api.guards.grpc_writer import Context
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.adapter_loader import LOADING_IS_OFF, AdapterLoader
from slipstream_server.service.adapters import LORA_IS_OFF
from slipstream_server.service.request_log import as_service_error
from slipstream_server.service.service import Service

_LOADING_COSTS = {"loaded_hbm": 0, "loaded_cpu": 1, "unloaded": 2, "loading": -1}


class AdapterManager:
    def __init__(self, service: Service, loader: AdapterLoader | None) -> None:
        self._adapters, self._loader = service.adapters, loader

    async def models(self, request: pb.ListAdaptersRequest, context: Context) -> Any:
        adapters = self._adapters
        if not (use := adapters.use()):
            return pb.ListAdaptersResponse(error_message=LORA_IS_OFF)
        on_device, on_host = adapters.digests_on("device"), adapters.digests_on("host")
        # A use is noted only when it begins and ends, and some adapters never rest.
        last_used = adapters.last_used | dict.fromkeys(use.running, time.time())
        response = pb.ListAdaptersResponse(success=True)
        for each in adapters.listed():
            status = "loaded_cpu" if each.digest in on_host else "unloaded"
            status = "loading" if each.name in use.waiting else status
            status = "loaded_hbm" if each.digest in on_device else status
            response.adapter_infos.add(
                adapter_id=each.name,
                loading_cost=_LOADING_COSTS[status],
                size_hbm=each.size * (each.digest in on_device),
                size_cpu=each.size * (each.digest in on_host),
                last_accessed=last_used.get(each.name, 0),
                status=status,
            )
        return response

    async def load_lora_adapter(self, request: pb.LoadAdapterRequest, context: Context) -> Any:
        # JetStream's clients may load an adapter again before each use.
        name, path = request.adapter_id, request.adapter_path
        outcome = await self._outcome(lambda loader: loader.load(name, path, "accept_same"))
        return pb.LoadAdapterResponse(**outcome)

    async def unload_lora_adapter(self, request: pb.UnloadAdapterRequest, context: Context) -> Any:
        outcome = await self._outcome(lambda loader: loader.unload(request.adapter_id))
        return pb.UnloadAdapterResponse(**outcome)

    async def _outcome(self, change: Callable[[AdapterLoader], Awaitable[None]]) -> dict[str, Any]:
        if not self._loader:
            return {"error_message": LOADING_IS_OFF}
        try:
            await change(self._loader)
        except InvalidRequest as error:
            message = str(as_service_error(error)).replace("lora_path", "adapter_path")
            return {"error_message": message}
        return {"success": True}
