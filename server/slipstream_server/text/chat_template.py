"""A model's chat template, in the Jinja dialect that such templates are written for."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slipstream_engine.checkpoints.folder import read_json, read_text
from slipstream_engine.errors import SetupError, first_line
from slipstream_server.errors import InvalidRequest

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, folder: Path, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        helpers: dict[str, Callable[[str], str]] = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        variables = {**helpers, **special_tokens, "tools": None, "documents": None}
        source = _find_source(folder)
        try:
            self._template = environment.from_string(source, variables) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template in {folder} is not valid, at line {error.lineno}: {error}"
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for the assistant's next turn."""
        if self._template is None:
            raise InvalidRequest("this model has no chat template; use /v1/completions")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                f"the model's chat template refused these messages: {first_line(error)}",
                param="messages",
            ) from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_source(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
    return source if isinstance(source, str) else None


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
