"""Writes a chat's prompt, with every message's text in it, or else refuses the chat."""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_server.text.templates.call_text import render_with_call_text
from slipstream_server.text.templates.chat_template import (
    ChatTemplate,
    MessageDict,
    TemplateRefused,
)
from slipstream_server.text.templates.tool_prompt import ToolPrompt, fit_tools
from slipstream_server.text.templates.tracing import Trace
from slipstream_server.text.templates.turns import REARRANGEMENTS, Turns
from slipstream_server.text.tools.types import Tool

log = logging.getLogger(__name__)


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
    fitted = fit_tools(template, messages, tools)
    # If a system message of ours lists the tools, it can be lost like any other.
    trace = Trace(messages, () if fitted.tools else tools)

    def plainly(turns: Turns) -> str:
        return template.render(turns, fitted.tools, variables, **options)

    def render(turns: Turns) -> str:
        if fitted.call_text_before is None:
            return plainly(turns)
        return render_with_call_text(plainly, turns, fitted.call_text_before)

    turns = fitted.messages
    traced = fit_tools(template, trace.messages, trace.tools or tools).messages
    refusal, changes = None, []
    for change, rearrange in REARRANGEMENTS.items():
        earlier, turns, traced = turns, list(rearrange(turns)), list(rearrange(traced))
        if turns != earlier:
            changes.append(change)
        elif refusal:
            continue
        try:
            prompt = render(turns)
        except TemplateRefused as error:
            refusal = error
            continue
        missing = None
        # A template may refuse the copy alone, as one would that looks up a call's tool by name.
        with contextlib.suppress(TemplateRefused):
            missing = trace.missing_from(render(traced))
        if not missing:
            for each in changes:
                _note(each)
            return prompt, fitted
        refusal = TemplateRefused(
            f"the model's chat template leaves out {missing}", param="messages"
        )
    assert refusal
    raise refusal


@functools.cache
def _note(change: str) -> None:
    log.info("Fitting chats to the template by %s, where they need it", change)
