"""A model's chat template, in the Jinja dialect that such templates are written for."""

import contextlib
import functools
import itertools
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

_OWN_VARIABLES = frozenset(["add_generation_prompt", "continue_final_message", "messages", "tools"])
_MARK = "7c1f9e52d04b"  # Text to find again in a prompt.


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
        self.source = find_template_source(folder, override)
        # Some models have a second template, for chats with tools.
        self.tool_source = find_template_source(folder, override, "tool_use")
        try:
            self._templates = {
                source: environment.from_string(source, variables)
                for source in {self.source, self.tool_source}
                if source
            }
        except jinja2.TemplateSyntaxError as error:
            origin = f"in {folder}" if override is None else "from --chat-template"
            raise SetupError(
                f"the chat template {origin} is not valid, at line {error.lineno}: {error}"
            ) from error

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for the assistant's next turn, or for the rest of the last message."""
        if taken := _OWN_VARIABLES.intersection(variables or ()):
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs"
            )
        variables = {
            **(variables or {}),
            "tools": list(tools) or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if not continue_final_message:
            return self._render_with_system(messages, variables)
        *earlier, last = messages
        marked = [*earlier, {**last, "content": f"{last['content']}{_MARK} "}]
        prompt, found, rest = self._render_with_system(marked, variables).rpartition(_MARK)
        if not found:
            raise InvalidRequest(
                "the model's chat template leaves out the last message's content, "
                "so it cannot be continued",
                param="continue_final_message",
            )
        # A template that trims a message's end has shown the model no trailing space.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render_with_system(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        if any(message["role"] == "system" for message in messages):
            with contextlib.suppress(InvalidRequest):
                if not self._drops_system:
                    return self._render(messages, variables)
            messages = _fold_system(messages)
        return self._render(messages, variables)

    @functools.cached_property
    def _drops_system(self) -> bool:
        """Most templates without the role refuse it, but some skip it without a word."""
        probe = [{"role": role, "content": role + _MARK} for role in ("system", "user")]
        with contextlib.suppress(InvalidRequest):
            prompt = self._render(probe, {"tools": None})
            return f"user{_MARK}" in prompt and f"system{_MARK}" not in prompt
        return False

    def _render(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        if not (source := self.tool_source if variables["tools"] else self.source):
            raise InvalidRequest(
                "this model has no chat template; "
                "use /v1/completions, or start the server with --chat-template"
            )
        try:
            return self._templates[source].render(variables | {"messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                f"the model's chat template refused these messages: {first_line(error)}",
                param="messages",
            ) from error


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Each system message becomes part of the user's turn beside it, or else a turn of its own."""
    folded: list[Message] = []
    for asks, group in itertools.groupby(messages, lambda each: each["role"] in ("system", "user")):
        turns = list(group)
        if asks and any(turn["role"] == "system" for turn in turns):
            turns = [{"role": "user", "content": "\n\n".join(turn["content"] for turn in turns)}]
        folded += turns
    return folded


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def find_template_source(
    folder: Path, override: str | None = None, name: str = "default"
) -> str | None:
    """`override` is a file's path or a template. A `folder` that is a file has no template."""
    if override is not None:
        return _read_override(override, name)
    for file in (f"additional_chat_templates/{name}.jinja", "chat_template.jinja"):
        if (folder / file).is_file():
            return read_text(folder / file)
    files = ("chat_template.json", "tokenizer_config.json")
    return next(filter(None, (_from_json(folder / file, name) for file in files)), None)


def _read_override(override: str, name: str) -> str:
    path = os.path.expanduser(override)
    # Unlike Path.exists(), this takes a template that is too long to be a file's name.
    if not os.path.exists(path):
        if "{{" in override or "{%" in override:
            return override
        raise SetupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    # A JSON file is valid Jinja too, and would be sent to the model whole.
    source = _from_json(Path(path), name) if path.endswith(".json") else read_text(Path(path))
    if not source or source.isspace():
        raise SetupError(f"{override} holds no chat template")
    return source


def _from_json(path: Path, name: str) -> str | None:
    source = read_json(path, optional=True).get("chat_template")
    if isinstance(source, list):
        named = {str(e.get("name")): e.get("template") for e in source if isinstance(e, dict)}
        source = named.get(name) or named.get("default")
    return source if isinstance(source, str) else None


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
