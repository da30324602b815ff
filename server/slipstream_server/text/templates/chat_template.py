"""A model's chat template: where it is kept, and how it is run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import read_json, read_text
from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.config.options import ReasoningParser, ToolCallParser
from slipstream_server.errors import InvalidRequest
from slipstream_server.processes.sandbox import Overrun, Sandbox
from slipstream_server.text.templates import jinja_dialect
from slipstream_server.text.tools.detection import call_format_of
from slipstream_server.text.tools.output_spec import ToolCallFormat

MessageDict = Mapping[str, Any]

_OWN_VARIABLES = frozenset(["add_generation_prompt", "continue_final_message", "messages", "tools"])
_MARK = "7c1f9e52d04b"  # An unlikely text, which shows where a message ended up in a prompt.


class TemplateRefused(InvalidRequest):
    """The template cannot render this chat. Unlike after a timeout, another form may be tried."""


class ChatTemplate:
    def __init__(
        self,
        folder: Path,
        special_tokens: Mapping[str, str],
        override: str | None = None,
        seconds: float = DEFAULT_CAPS.template_timeout,
        *,
        reasoning_parser: ReasoningParser | None = None,
        tool_call_parser: ToolCallParser | None = None,
    ) -> None:
        """The parsers name the model's formats, for a template that does not show them."""
        self.reasoning_parser, self.tool_call_parser = reasoning_parser, tool_call_parser
        self._sandbox = Sandbox(jinja_dialect.render, seconds, "--template-timeout")
        self.close = self._sandbox.close
        self._constants = {**special_tokens, "documents": None}
        self._reserved = _OWN_VARIABLES.union(special_tokens)  # These may end a turn.
        self.source = find_template_source(folder, override)
        # Some models have a second template, for chats with tools.
        self.tool_source = find_template_source(folder, override, "tool_use")
        try:
            for source in filter(None, {self.source, self.tool_source}):
                jinja_dialect.check_syntax(source)
        except jinja2.TemplateSyntaxError as error:
            origin = f"in {folder}" if override is None else "from --chat-template"
            raise SetupError(
                f"the chat template {origin} is not valid, at line {error.lineno}: {error}"
            ) from error

    @property
    def can_skip_thinking(self) -> bool:
        """Whether `enable_thinking` has an effect. For Harmony, the server applies it."""
        is_harmony = self.call_format(with_tools=False) is ToolCallFormat.HARMONY
        return is_harmony or "enable_thinking" in (self.source or "")

    def call_format(self, *, with_tools: bool) -> ToolCallFormat | None:
        """None if neither a flag nor the source gives a format that we can parse."""
        if self.reasoning_parser == "openai_gptoss":  # One format holds both reasoning and calls.
            return ToolCallFormat.HARMONY
        source = self.tool_source if with_tools else self.source
        return call_format_of(source or "", self.tool_call_parser)

    def render(
        self,
        messages: Sequence[MessageDict],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for the assistant's next turn, or for the rest of the last message."""
        if taken := self._reserved.intersection(variables or ()):
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs"
            )
        variables = {
            **(variables or {}),
            "tools": list(tools) or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if not continue_final_message:
            return self._render(messages, variables)
        *earlier, last = messages
        marked = [*earlier, {**last, "content": f"{last['content']}{_MARK} "}]
        prompt, found, rest = self._render(marked, variables).rpartition(_MARK)
        if not found:
            raise TemplateRefused(
                "the model's chat template leaves out the last message's content, "
                "so it cannot be continued",
                param="continue_final_message",
            )
        # A template that trims a message's end has shown the model no trailing space.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def probe(
        self, messages: Sequence[MessageDict], tools: Sequence[MessageDict], **options: Any
    ) -> str:
        """Renders a trial chat. The text is empty if the template refuses it."""
        try:
            return self.render(messages, tools, **options)
        except TemplateRefused:
            return ""

    def _render(self, messages: Sequence[MessageDict], variables: dict[str, Any]) -> str:
        if not (source := self.tool_source if variables["tools"] else self.source):
            raise TemplateRefused(
                "this model has no chat template; "
                "use /v1/completions, or start the server with --chat-template"
            )
        try:
            text, fault = self._sandbox(
                source, {**self._constants, **variables, "messages": messages}
            )
        except Overrun as error:
            raise InvalidRequest(f"the model's chat template {error}", param="messages") from None
        except (TypeError, ValueError, RecursionError) as error:  # From a Python caller's values.
            raise TemplateRefused(f"a chat may hold only what JSON can: {error}") from None
        if fault is not None:
            fault = fault.replace(jinja_dialect.LABEL, "")
            raise TemplateRefused(
                f"the model's chat template refused these messages: {fault}", param="messages"
            )
        return str(text)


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
