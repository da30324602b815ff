"""The HTTP routes."""

import functools
import importlib.metadata
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from slipstream_server.api.anthropic import messages
from slipstream_server.api.anthropic.body import CountBody, MessagesBody
from slipstream_server.api.description import Description
from slipstream_server.api.http import openapi
from slipstream_server.api.http.docs_page import docs_page
from slipstream_server.api.http.endpoint import Handler, NoResponse, endpoint
from slipstream_server.api.http.middleware import add_middleware, has_key
from slipstream_server.api.json_responses import ErrorResponse, error_response, json_response
from slipstream_server.api.openai import adapters, completions, embeddings, responses, tokens
from slipstream_server.api.openai.requests import ChatBody, CompletionBody
from slipstream_server.api.openai.responses_body import ResponsesBody
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import ServiceError, Unavailable
from slipstream_server.service.adapter_loader import LOADING_IS_OFF, AdapterLoader
from slipstream_server.service.embeddings import NO_EMBEDDINGS
from slipstream_server.service.input_processor import NO_GENERATION
from slipstream_server.service.request_log import as_service_error
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.service import Service

_Posts = Mapping[str, tuple[type[RequestModel], Handler, str]]

_POSTS: _Posts = {  # Those of a model that generates.
    "/v1/chat/completions": (ChatBody, completions.chat, "Answer a chat"),
    "/v1/completions": (CompletionBody, completions.complete, "Continue or score a text"),
    "/v1/responses": (ResponsesBody, responses.respond, "Answer a chat, in the Responses API"),
    "/v1/messages": (MessagesBody, messages.create, "Answer a chat, in Anthropic's Messages API"),
    "/v1/messages/count_tokens": (CountBody, messages.count_tokens, "Count such a chat's tokens"),
}
_EMBEDDING_POSTS: _Posts = {
    "/v1/embeddings": (embeddings.EmbeddingBody, embeddings.create, "Embed texts"),
}
_TOKENIZER_POSTS: _Posts = {
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize, "A text or a chat as token ids"),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize, "Token ids as text"),
}
# Routes of OpenAI's and vLLM's that we lack, by how their paths start.
_UNSUPPORTED_ROUTES = {
    ("/pooling",): "pooling is not supported, except by /v1/embeddings",
    ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/classify"): (
        "classifiers, rerankers and reward models are not served"
    ),
    ("/v1/audio", "/v1/realtime"): "audio is not supported",
    ("/v1/images", "/v1/videos"): "images and video are not supported",
    ("/v1/files", "/v1/batches", "/v1/messages/batches"): "files and batches are not supported",
    ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"): LOADING_IS_OFF,
    ("/start_profile", "/stop_profile"): "profiling needs --profile-dir, and a POST",
    ("/v1/responses/resp_", "/v1/conversations"): (
        "responses and conversations are not stored; send the whole history as input"
    ),
}


def create_app(service: Service, options: ServerOptions, loader: AdapterLoader | None) -> ASGIApp:
    version = importlib.metadata.version("slipstream")
    app = FastAPI(title="Slipstream", version=version, openapi_url=None)
    if service.limits.pooling:
        posts, absent = _EMBEDDING_POSTS, {tuple(_POSTS): NO_GENERATION}
    else:
        posts, absent = _POSTS, {tuple(_EMBEDDING_POSTS): NO_EMBEDDINGS}
    posts = {**posts, **_TOKENIZER_POSTS, **(_adapter_posts(loader) if loader else {})}
    _add_error_handlers(app, _UNSUPPORTED_ROUTES | absent)
    for path, (kind, handler, summary) in posts.items():
        app.post(path, summary=summary)(endpoint(service, kind, handler))
    _add_info_routes(app, service, Description(service, options))
    _add_open_routes(app, service, options)
    if options.profile_dir:
        _add_profiling(app, service, options.profile_dir)
    _add_docs(app, service, posts, needs_key=options.api_key is not None)
    return add_middleware(app, options, service)


def _adapter_posts(loader: AdapterLoader) -> _Posts:
    load, unload = (functools.partial(x, loader) for x in (adapters.load, adapters.unload))
    return {
        "/v1/load_lora_adapter": (adapters.LoadBody, load, "Load or replace a LoRA adapter"),
        "/v1/unload_lora_adapter": (adapters.UnloadBody, unload, "Unload a LoRA adapter"),
    }


def _add_info_routes(app: FastAPI, service: Service, description: Description) -> None:
    @app.get("/tokenizer_info", summary="The special tokens and the chat template")
    async def tokenizer_info() -> Response:
        return tokens.tokenizer_info(service)

    @app.get("/v1/models", summary="The served model, and then its adapters")
    async def models() -> Response:
        names = map(description.of_model, service.model_names)
        others = map(description.of_adapter, service.adapters.listed())
        return json_response({"object": "list", "data": [*names, *others]})

    @app.get("/v1/models/{name:path}", summary="The served model, or an adapter")
    async def one_model(name: str) -> Response:
        if service.adapters.pick(name) and name not in ("", *service.model_names):
            return json_response(description.of_adapter(service.adapters.by_name[name]))
        return json_response(description.of_model(name))

    @app.get("/version", summary="The server's version")
    async def version() -> Response:
        return json_response({"version": app.version})


def _add_open_routes(app: FastAPI, service: Service, options: ServerOptions) -> None:
    """These routes need no key, so they must reveal no file path and nothing about the owner."""
    collector = service.exporter.with_aliases(is_named=bool(options.served_model_name))

    @app.head("/livez", include_in_schema=False)
    @app.get("/livez", summary="Liveness: whether this front end answers")
    async def liveness() -> Response:
        return json_response({"status": "ok"})

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", summary="Readiness: whether the server takes work")
    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="The same as /readyz")
    async def readiness(request: Request) -> Response:
        if problem := service.problem:
            state = (
                "the server is shutting down" if service.is_draining else "no replica is serving"
            )
            raise Unavailable(problem if has_key(request.scope, options) else state)
        return json_response({"status": "ok"})

    @app.get("/metrics", summary="Metrics for Prometheus", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


def _add_profiling(app: FastAPI, service: Service, folder: str) -> None:
    @app.post("/start_profile", summary="Start a JAX profile of each replica")
    async def start_profile() -> Response:
        await service.profile(folder)
        return json_response({"status": "started"})

    @app.post("/stop_profile", summary="Finish the profiles, and write them")
    async def stop_profile() -> Response:
        await service.profile(None)
        return json_response({"status": "written"})


def _add_docs(app: FastAPI, service: Service, posts: _Posts, *, needs_key: bool) -> None:
    bodies = {path: kind for path, (kind, _, _) in posts.items()}
    describe = functools.cache(lambda: openapi.describe(app, bodies, needs_key=needs_key))

    @app.get("/openapi.json", include_in_schema=False)
    async def document() -> Response:
        return json_response(await service.threads.run(describe))

    @app.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return docs_page()


def _add_error_handlers(app: FastAPI, unsupported: Mapping[tuple[str, ...], str]) -> None:
    @app.exception_handler(ServiceError)
    async def service_error(request: Request, error: ServiceError) -> Response:
        return error_response(as_service_error(error))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path, status = request.scope["path"][:200], error.status_code
        lacking = next(
            (why for starts, why in unsupported.items() if path.startswith(starts)), None
        )
        if status == 405 and lacking == LOADING_IS_OFF:  # The route exists.
            lacking = None
        message = f"{request.method} {path}: {lacking or error.detail}"
        return ErrorResponse(message, status, error.headers, code=lacking and "unsupported")

    @app.exception_handler(ClientDisconnect)
    async def disconnected_while_sending(request: Request, error: ClientDisconnect) -> Response:
        return NoResponse()

    @app.exception_handler(Exception)
    async def crash(request: Request, error: Exception) -> Response:
        return error_response(as_service_error(error))
