"""The markers that a chat template writes around turns, calls, results and tool definitions.

A marker may be a token or plain text, and a template may build one from parts. So this renders a
few small chats, and reads what stands around their texts.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from slipstream_server.text.templates.chat_template import ChatTemplate, MessageDict
from slipstream_server.text.templates.tool_prompt import fit_tools
from slipstream_server.text.templates.tool_support import (
    PROBED_CALL,
    PROBED_HISTORY,
    PROBED_RESULT,
    PROBED_TOOL,
    PROBED_USER,
)
from slipstream_server.text.templates.turns import Turns, fold_systems
from slipstream_server.text.tools.output_spec import ARGS, CALL_ID, END_FUNCTION
from slipstream_server.text.tools.types import Tool

TAG = re.compile(r"<{1,2}[^\s<>]{1,40}>{1,2}|\[/?[A-Za-z_]{1,40}\]")
# Older templates open a turn with words alone, such as "USER:" or "### Response".
_HEADING = re.compile(r"(?:#+ ?\w[\w ]{0,38}:?|\w[\w ]{0,38}:)(?=\s*\Z)")
_INSIDE_AN_ANSWER = re.compile(r"think|thought|reasoning|tool.?call|python_tag", re.IGNORECASE)

_SYSTEM, _ANSWER, _SECOND = "probed_system", "probed_answer", "probed_again"
_TURNS: list[MessageDict] = [
    {"role": "system", "content": _SYSTEM},
    {"role": "user", "content": PROBED_USER},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _SECOND},
]


@dataclass(frozen=True)
class TemplateMarkers:
    turns: frozenset[str]
    # The markers on either side of a call, of a result, and of a tool's definition.
    calls: frozenset[str]
    results: frozenset[str]
    tools: frozenset[str]


def is_inside_an_answer(marker: str) -> bool:
    """Whether a model writes this marker within its own turn, around its reasoning or its calls."""
    return marker in (ARGS, CALL_ID) or bool(_INSIDE_AN_ANSWER.search(marker))


def find_markers(
    template: ChatTemplate, tokens: Collection[str], *, with_tools: bool
) -> TemplateMarkers:
    """`tokens` are the control tokens' spellings. `with_tools` is for a chat with tools or calls,
    which may get another template, or our own wrappers."""

    def render(messages: Turns, tools: list[dict[str, Any]]) -> str:
        forms = (messages, list(fold_systems(messages)))
        texts = (template.probe(form, tools, add_generation_prompt=False) for form in forms)
        return next(filter(None, texts), "")

    tools = [Tool(PROBED_TOOL)] if with_tools else []
    described = [tool.for_template() for tool in tools]
    histories = [render(PROBED_HISTORY, described)]
    for as_text in (False, True) if with_tools else ():
        fitted = fit_tools(template, PROBED_HISTORY, tools, as_text=as_text)
        histories.append(render(fitted.messages, fitted.tools))
    plain = [render(_TURNS, [])]
    if with_tools and template.tool_source != template.source:
        plain.append(render(_TURNS, described))
    # A template that renders none of these may use any marker that its source has.
    plain = plain if any(plain) else [template.source or "", template.tool_source or ""]
    unlike_tags = [x for x in tokens if not TAG.fullmatch(x)]
    spellings = sorted(unlike_tags, key=len, reverse=True)
    finder = re.compile("|".join([*map(re.escape, spellings), TAG.pattern]))

    def around(text: str) -> frozenset[str]:
        sides = [history.partition(text) for history in histories if text in history]
        # This tag is inside Qwen3.5's markers, and is also ordinary XML.
        sides = [(before, text, after.replace(END_FUNCTION, "")) for before, _, after in sides]
        nearest = (finder.findall(x)[-1:] + finder.findall(y)[:1] for x, _, y in sides)
        return frozenset(marker for pair in nearest for marker in pair)

    turns = {marker for text in plain for marker in (*finder.findall(text), *_headings(text))}
    for history in (x for x in histories if PROBED_RESULT in x):
        # Qwen's results are wrapped inside a user's turn. Others have a turn of their own.
        opener = finder.findall(history.partition(PROBED_USER)[0])[-1:]
        up_to_result = history.partition(PROBED_RESULT)[0]
        before = up_to_result.rpartition(PROBED_CALL)[2].rpartition(PROBED_USER)[2]
        if not (opener and opener[0] in before):
            turns.update(finder.findall(before)[-1:])
    return TemplateMarkers(
        turns=frozenset(marker for marker in turns if not is_inside_an_answer(marker)),
        calls=around(PROBED_CALL),
        results=around(PROBED_RESULT),
        tools=around(PROBED_TOOL),
    )


def find_answer_end(template: ChatTemplate, tokens: Collection[str]) -> str | None:
    """Which of `tokens` comes straight after an answer, if any does."""
    # A last answer may have an ending of its own, or none until the next turn opens.
    for turns in (_TURNS[1:3], _TURNS[1:]):
        prompt = template.probe(turns, [], add_generation_prompt=False)
        if after := prompt.partition(_ANSWER)[2].lstrip():
            ends = (x for x in tokens if after.startswith(x) and not is_inside_an_answer(x))
            return max(ends, key=len, default=None)
    return None


def _headings(prompt: str) -> list[str]:
    def before(text: str) -> list[str]:
        start, found, _ = prompt.partition(text)
        last_line = re.split(rf"{TAG.pattern}|probed_\w+|\n(?=\s*\S)", start)[-1]
        return _HEADING.findall(last_line) if found else []

    # Before a system message, such words may be only the template's own prose.
    between_turns = before(_ANSWER) + before(_SECOND)
    return between_turns and between_turns + before(_SYSTEM)
