"""Writes a chat's prompt, with every message's text in it, or else refuses the chat."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slipstream_server.text.templates import harmony_prompt
from slipstream_server.text.templates.call_text import render_with_call_text
from slipstream_server.text.templates.chat_template import (
    ChatTemplate,
    MessageDict,
    TemplateRefused,
)
from slipstream_server.text.templates.tool_listing import DISGUISE, disguised
from slipstream_server.text.templates.tool_prompt import ToolPrompt, fit_tools, uses_tools
from slipstream_server.text.templates.tracing import THE_TOOLS, Trace
from slipstream_server.text.templates.turns import REARRANGEMENTS, Turns, fold_systems
from slipstream_server.text.tools.output_spec import ToolCallFormat
from slipstream_server.text.tools.types import Tool

log = logging.getLogger(__name__)


class _ToolsLeftOut(Exception):
    """The template lists tools, but not in this chat, as SmolLM3's after `/system_override`."""


def write_prompt(
    template: ChatTemplate,
    messages: Sequence[MessageDict],
    tools: Sequence[Tool] = (),
    variables: Mapping[str, Any] | None = None,
    **options: bool,
) -> tuple[str, ToolPrompt]:
    """The messages must have been through `normalize`. `options` are `ChatTemplate.render`'s.

    A chat is rearranged only if the template does not show it whole as it is.
    """
    trace = Trace(messages, tools)

    def render(turns: Turns, fitted: ToolPrompt) -> str:
        is_harmony = fitted.call_format is ToolCallFormat.HARMONY
        run = functools.partial(harmony_prompt.render, template) if is_harmony else template.render

        def plainly(turns: Turns) -> str:
            if not fitted.hides_parameters:
                return run(turns, fitted.tools, variables, **options)
            return run(turns, disguised(fitted.tools), variables, **options).replace(DISGUISE, "")

        if fitted.call_text_before is None:
            return plainly(turns)
        frame = harmony_prompt.PREAMBLE if is_harmony else "{}"
        return render_with_call_text(plainly, turns, fitted.call_text_before, frame)

    def write(*, as_text: bool, teach: bool = False) -> tuple[str, ToolPrompt]:
        fitted = fit_tools(template, messages, tools, as_text=as_text, teach=teach)
        tagged = fit_tools(template, trace.messages, trace.tools, as_text=as_text, teach=teach)
        try:
            return _first_whole(render, fitted, tagged, trace), fitted
        except _ToolsLeftOut:
            _note("listing the tools in the system message")
            return write(as_text=as_text, teach=True)

    try:
        return write(as_text=False)
    except TemplateRefused:
        if uses_tools(messages, ()):
            with contextlib.suppress(TemplateRefused):
                written = write(as_text=True)
                _note("writing calls and results as text")
                return written
        raise


def _first_whole(
    render: Callable[[Turns, ToolPrompt], str], fitted: ToolPrompt, tagged: ToolPrompt, trace: Trace
) -> str:
    """The prompt of the mildest rearrangement that loses nothing."""
    turns, traced = fitted.messages, tagged.messages
    refusal, missing, changes = None, None, []
    for change, rearrange in REARRANGEMENTS.items():
        # A template reads its switches from the system message, so the tools are moved first.
        if rearrange is fold_systems and missing == THE_TOOLS and fitted.tools:
            raise _ToolsLeftOut
        earlier, turns, traced = turns, list(rearrange(turns)), list(rearrange(traced))
        if turns != earlier:
            changes.append(change)
        elif refusal:
            continue
        try:
            prompt = render(turns, fitted)
        except TemplateRefused as error:
            refusal = error
            continue
        missing = None
        # A template may refuse the copy alone, as one would that looks up a call's tool by name.
        with contextlib.suppress(TemplateRefused):
            missing = trace.missing_from(render(traced, tagged))
        if not missing:
            for each in changes:
                _note(each)
            return prompt
        refusal = TemplateRefused(
            f"the model's chat template leaves out {missing}", param="messages"
        )
    assert refusal
    raise refusal


@functools.cache
def _note(change: str) -> None:
    log.info("Fitting chats to the template by %s, where they need it", change)
