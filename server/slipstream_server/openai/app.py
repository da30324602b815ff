"""The HTTP routes."""

import asyncio
import dataclasses
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from slipstream_server.auth import check_key
from slipstream_server.errors import InvalidRequest, ServiceError, Unauthenticated, Unavailable
from slipstream_server.openai.replies import ChatFormat, CompletionFormat
from slipstream_server.openai.requests import Body, ChatBody, CompletionBody
from slipstream_server.openai.sending import (
    GenerationResponse,
    error_json,
    error_response,
    json_response,
)
from slipstream_server.service import MAX_REQUEST_BYTES, Service, check_choice_count
from slipstream_server.settings import parse

# Parsing more than this could hold up the other streams, and less is not worth a thread.
_PARSE_INLINE_BYTES = 64 * 2**10
_OPEN_PATHS = ("/health", "/metrics")  # Probes and scrapers have no key.


def create_app(service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(title="Slipstream", openapi_url=None)
    _add_error_handlers(app)
    app.add_middleware(_RequireKey, api_key)
    model = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "slipstream",
        "root": service.model_name,
        "max_model_len": service.limits.max_model_len,
        "slipstream": dataclasses.asdict(service.info)
        | dataclasses.asdict(service.limits)
        | {"replicas": service.replica_count},
    }

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await _read_body(request, ChatBody, service.model_name)
        options = body.options(service.defaults)
        prompt = await service.encode_chat(message.for_template() for message in body.messages)
        reply = ChatFormat(
            service.model_name, service.tokenizer, stream=body.stream, logprobs=body.logprobs
        )
        generation = await service.generate([prompt], options)
        return GenerationResponse(generation, reply, body.stream_options if body.stream else None)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await _read_body(request, CompletionBody, service.model_name)
        check_choice_count(len(body.prompt) * body.n)
        prompts = [
            (prompt, await service.encode(prompt, add_special_tokens=body.add_special_tokens))
            if isinstance(prompt, str)
            else (None, prompt)
            for prompt in body.prompt
        ]
        reply = CompletionFormat(
            service.model_name,
            service.tokenizer,
            [prompt for prompt in prompts for _ in range(body.n)],
            echo=body.echo,
            logprobs=body.logprobs is not None,
        )
        options = body.options(service.defaults)
        generation = await service.generate([ids for _, ids in prompts], options)
        return GenerationResponse(generation, reply, body.stream_options if body.stream else None)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        _check_model(name, service.model_name)
        return json_response(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if problem := service.problem:
            raise Unavailable(problem)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


@dataclasses.dataclass
class _RequireKey:
    """Plain ASGI, since Starlette's middleware base class would hide a hang-up."""

    app: ASGIApp
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _OPEN_PATHS:
                check_key(self.key, dict(scope["headers"]).get(b"authorization", b""))
        except Unauthenticated as error:
            return await error_response(error)(scope, receive, send)
        await self.app(scope, receive, send)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ServiceError)
    async def service_error(request: Request, error: ServiceError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        status = error.status_code
        return json_response(error_json(message, status), status, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def hung_up_while_sending(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)


async def _read_body(request: Request, kind: type[Body], model_name: str) -> Body:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_REQUEST_BYTES:
            raise InvalidRequest(
                f"the request body is larger than {MAX_REQUEST_BYTES} bytes",
                code="request_too_large",
            )
    if len(raw) > _PARSE_INLINE_BYTES:
        body = await asyncio.to_thread(parse, kind, bytes(raw))
    else:
        body = parse(kind, bytes(raw))
    _check_model(body.model, model_name)
    return body


def _check_model(asked: str | None, served: str) -> None:
    if asked and asked != served:
        raise InvalidRequest(
            f"the model {asked!r} is not served here; {served!r} is",
            param="model",
            code="model_not_found",
        )
