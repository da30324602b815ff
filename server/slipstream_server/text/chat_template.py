"""A model's chat template, in the Jinja dialect that such templates are written for."""

import json
import os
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
    def __init__(
        self, folder: Path, special_tokens: Mapping[str, str], override: str | None = None
    ) -> None:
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
        self.source = source = find_template_source(folder, override)
        try:
            self._template = environment.from_string(source, variables) if source else None
        except jinja2.TemplateSyntaxError as error:
            origin = f"in {folder}" if override is None else "from --chat-template"
            raise SetupError(
                f"the chat template {origin} is not valid, at line {error.lineno}: {error}"
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt for the assistant's next turn."""
        if self._template is None:
            raise InvalidRequest(
                "this model has no chat template; "
                "use /v1/completions, or start the server with --chat-template"
            )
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


def find_template_source(folder: Path, override: str | None = None) -> str | None:
    """`override` is a file's path or a template. A `folder` that is a file has no template."""
    if override is not None:
        return _read_override(override)
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    return _from_json(folder / "chat_template.json") or _from_json(folder / "tokenizer_config.json")


def _read_override(override: str) -> str:
    path = os.path.expanduser(override)
    # Unlike Path.exists(), this takes a template that is too long to be a file's name.
    if not os.path.exists(path):
        if "{{" in override or "{%" in override:
            return override
        raise SetupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    # A JSON file is valid Jinja too, and would be sent to the model whole.
    source = _from_json(Path(path)) if path.endswith(".json") else read_text(Path(path))
    if not source or source.isspace():
        raise SetupError(f"{override} holds no chat template")
    return source


def _from_json(path: Path) -> str | None:
    source = read_json(path, optional=True).get("chat_template")
    if isinstance(source, list):
        entries = (entry for entry in source if isinstance(entry, dict))
        source = next((e.get("template") for e in entries if e.get("name") == "default"), None)
    return source if isinstance(source, str) else None


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
