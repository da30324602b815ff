"""vLLM's routes that load and unload a LoRA adapter. A success is plain text, as it is there."""

from starlette.responses import PlainTextResponse, Response

from slipstream_server.service.adapter_loader import AdapterLoader
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.service import Service


class LoadBody(RequestModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadBody(RequestModel):
    lora_name: str


async def load(loader: AdapterLoader, service: Service, body: LoadBody) -> Response:
    await loader.load(body.lora_name, body.lora_path, "replace" if body.load_inplace else "refuse")
    return PlainTextResponse(f"Success: the adapter '{body.lora_name}' is loaded.")


async def unload(loader: AdapterLoader, service: Service, body: UnloadBody) -> Response:
    await loader.unload(body.lora_name)
    return PlainTextResponse(f"Success: the adapter '{body.lora_name}' is unloaded.")
