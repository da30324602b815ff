"""The OpenAPI document. FastAPI cannot see the bodies, since we parse them ourselves."""

from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from slipstream_server.api.http.examples import EXAMPLES
from slipstream_server.api.http.middleware import OPEN_PATHS
from slipstream_server.api.json_responses import MESSAGES_PATH, Json
from slipstream_server.service.request_model import RequestModel

_TEXT = {"type": "string"}
_PARTS = {"type": "array", "items": {"type": "object"}}
# Forms that validators convert to a field's own type, which is all that pydantic describes.
_OTHER_FORMS: dict[tuple[str, str], Json] = {
    **{(name, "stop"): _TEXT for name in ("ChatBody", "CompletionBody", "ResponsesBody")},
    **{("InputItem", key): _PARTS for key in ("content", "output", "summary")},
    **{(name, "system"): _PARTS for name in ("CountBody", "MessagesBody")},
    ("Turn", "content"): _TEXT,
    ("ChatMessage", "content"): _PARTS,
    ("CompletionBody", "prompt"): _TEXT,
    ("EmbeddingBody", "input"): _TEXT,
    ("ResponsesBody", "input"): _TEXT,
}
_ERROR = {"description": 'An error: `{"error": {"message", "type", "param", "code"}}`'}
_ANTHROPIC_ERROR = {"description": 'An error: `{"type", "error": {"type", "message"}}`'}


def describe(app: FastAPI, bodies: Mapping[str, type[RequestModel]], *, needs_key: bool) -> Json:
    """`bodies` has the body that each POST route takes, by path."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    references, definitions = models_json_schema(
        [(kind, "validation") for kind in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"]
    for (name, key), form in _OTHER_FORMS.items():
        if name in schemas:
            fields = schemas[name]["properties"]
            fields[key] = {"anyOf": [form, fields[key]]}
    document["components"] = {"schemas": schemas}
    for path, kind in bodies.items():
        examples = {name: {"value": value} for name, value in EXAMPLES[path].items()}
        content = {"schema": references[kind, "validation"], "examples": examples}
        body = {"required": True, "content": {"application/json": content}}
        document["paths"][path]["post"]["requestBody"] = body
    if needs_key:  # This gives the docs page its "Authorize" button.
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        error = _ANTHROPIC_ERROR if path.startswith(MESSAGES_PATH) else _ERROR
        for operation in operations.values():
            operation["responses"] = {"200": operation["responses"]["200"], "default": error}
            if needs_key and path not in OPEN_PATHS:
                operation["security"] = [{"key": []}]
    return document
