"""Turns a chat into a prompt, generation options and a parser for the output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from slipstream_server.errors import InvalidRequest
from slipstream_server.service.generation_options import GenerationOptions, generation_options
from slipstream_server.service.json_shape import check_shapes
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.service import Service
from slipstream_server.service.tool_schemas import enforceable_grammar
from slipstream_server.service.unknown_keys import note_ignored
from slipstream_server.text.templates import harmony_prompt
from slipstream_server.text.templates.chat_template import MessageDict
from slipstream_server.text.templates.control_tokens import MarkerGuard
from slipstream_server.text.templates.prompt import write_prompt
from slipstream_server.text.templates.tool_listing import unknown_keywords
from slipstream_server.text.templates.tool_prompt import (
    ToolPrompt,
    arguments_in,
    normalize,
    uses_tools,
)
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tools.detection import reasoning_mode, reasoning_tags
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat
from slipstream_server.text.tools.types import NamedTool, Tool, ToolChoice, callable_tools


@dataclass(frozen=True)
class Chat:
    messages: Sequence[MessageDict]  # In OpenAI's spec, with content as a string or null.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Overrules add_generation_prompt.
    add_special_tokens: bool = False  # A template writes its own.


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    options: GenerationOptions
    new_parser: Callable[[], OutputParser]  # Each choice needs its own.


async def prepare_chat(
    service: Service, chat: Chat, params: SamplingParams, logprobs: int | None = None
) -> PreparedChat:
    text, spec, guard = await service.template_threads.run(_render, service, chat, params)
    prompt = await service.inputs.encode(text, add_special_tokens=False)
    if guard:
        guard.check(text, prompt)
    if chat.add_special_tokens:
        prompt = await service.inputs.encode(text, add_special_tokens=True)
    special_ids = _special_ids(service.tokenizer, spec.markers)
    spec = replace(spec, marks_plain_text=spec.can_be_quoted(special_ids))
    grammar = await enforceable_grammar(service, spec, special_ids)
    options = generation_options(params, service.defaults, grammar, logprobs)
    options = replace(
        options,
        output=spec,
        starts_text=not chat.continue_final_message,
        kept_special_ids=frozenset(special_ids.values()),
        stop=() if spec.must_call else options.stop,  # A stop string would cut a call short.
    )
    return PreparedChat(prompt, options, lambda: OutputParser(spec))


def _render(
    service: Service, chat: Chat, params: SamplingParams
) -> tuple[str, OutputSpec, MarkerGuard | None]:
    if not chat.messages:
        raise InvalidRequest("a chat needs at least one message", param="messages")
    check_shapes(arguments_in(chat.messages), service.caps, "messages")
    template, messages = service.template, list(map(normalize, chat.messages))
    tools, variables = callable_tools(chat.tools, chat.tool_choice), chat.template_kwargs
    # A model that is shown tools it may not call would write its calls as content.
    shown, guard = chat.tools if tools else (), None
    if not service.caps.trust_control_tokens:
        guard = service.marker_guard(with_tools=uses_tools(messages, shown))
        messages, shown, variables = guard.label(messages, shown, variables)
    text, fitted = write_prompt(
        template,
        messages,
        shown,
        variables,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
    )
    text = guard.finish(text) if guard else text
    source = (template.tool_source if fitted.tools else template.source) or ""
    _note_unused(source, variables, fitted)
    continued = chat.messages[-1].get("content") if chat.continue_final_message else None
    must_call, constraint = chat.tool_choice not in ("auto", "none"), params.constraint()
    parser, is_constrained = template.reasoning_parser, must_call or bool(constraint)
    spec = OutputSpec(
        reasoning=reasoning_mode(
            text, source, parser, continued=continued, is_constrained=is_constrained
        ),
        reasoning_tags=reasoning_tags(source, parser),
        call_format=fitted.call_format,
        tools=tools,
        must_call=must_call,
        parallel=chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool),
        constraint=constraint,
        is_continued=chat.continue_final_message,
    )
    if spec.is_harmony and spec.is_continued and must_call:
        raise InvalidRequest(
            "in this model's format a continued message is the final one, so no call can follow it",
            param="tool_choice",
        )
    return text, spec, guard


def _note_unused(source: str, variables: Mapping[str, Any], fitted: ToolPrompt) -> None:
    ours = harmony_prompt.VARIABLES if fitted.call_format is ToolCallFormat.HARMONY else ()
    for name in (name for name in variables if name not in source and name not in ours):
        note_ignored("the chat template's variable", name)
    for keyword in unknown_keywords(source, fitted.tools) if fitted.rewrites_schemas else ():
        note_ignored("in the chat template's list of tools the keyword", keyword.lstrip("$"))


def _special_ids(tokenizer: Tokenizer, markers: Sequence[str]) -> dict[str, int]:
    """The markers that this tokenizer would leave out of the output's text, with their ids."""
    return {
        marker: token
        for marker in markers
        for token in tokenizer.encode(marker, add_special_tokens=False)
        if tokenizer.is_special(token) and tokenizer.token_bytes(token) == marker.encode()
    }
