"""The markers that a chat template writes around turns, calls, results and tool definitions.

A marker may be a token or plain text, and a template may build one from parts. So this renders a
few small chats, and reads what stands around their texts.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates.chat_template import ChatTemplate, Message, TemplateStopped
from slipstream_server.text.templates.tool_prompt import fit_tools
from slipstream_server.text.tools.answer_shape import ARGS, CALL_ID
from slipstream_server.text.tools.types import Tool

TAG = re.compile(r"<{1,2}[^\s<>]{1,40}>{1,2}|\[/?[A-Za-z_]{1,40}\]")
# Older templates open a turn with words alone, such as "USER:" or "### Response".
_HEADING = re.compile(r"(?:#+ ?\w[\w ]{0,38}:?|\w[\w ]{0,38}:)(?=\s*\Z)")
_INSIDE_AN_ANSWER = re.compile(r"think|thought|reasoning|tool.?call|python_tag", re.IGNORECASE)

_SYSTEM, _FIRST, _ANSWER, _SECOND = "probed_system", "probed_first", "probed_answer", "probed_again"
_TOOL, _CALL, _RESULT = "probed_tool", "probed_call", "probed_result"
_TURNS: list[Message] = [
    {"role": "system", "content": _SYSTEM},
    {"role": "user", "content": _FIRST},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _SECOND},
]
_A_CALL = {"id": "123456789", "type": "function", "function": {"name": _CALL, "arguments": {}}}
_TOOL_TURNS: list[Message] = [
    {"role": "user", "content": _FIRST},
    {"role": "assistant", "content": "", "tool_calls": [_A_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _A_CALL["id"]},
]


@dataclass(frozen=True)
class TemplateMarkers:
    turns: frozenset[str]
    # Each of these has the markers on either side of such a thing.
    calls: frozenset[str]
    results: frozenset[str]
    tools: frozenset[str]


def is_inside_an_answer(marker: str) -> bool:
    """Whether a model writes this marker within its own turn, around its thinking or its calls."""
    return marker in (ARGS, CALL_ID) or bool(_INSIDE_AN_ANSWER.search(marker))


def find_markers(
    template: ChatTemplate, tokens: Collection[str], *, with_tools: bool
) -> TemplateMarkers:
    """`tokens` are the control tokens' spellings. `with_tools` is for a chat with tools or calls,
    which may get another template, or our own wrappers."""
    tools = [Tool(_TOOL)] if with_tools else []
    described = [tool.for_template() for tool in tools]
    fitted = fit_tools(template, _TOOL_TURNS, tools)
    histories = [_render(template, _TOOL_TURNS, described)]
    histories += [_render(template, fitted.messages, fitted.tools)] if with_tools else []
    plain = [_render(template, _TURNS, [])]
    if with_tools and template.tool_source != template.source:
        plain.append(_render(template, _TURNS, described))
    # A template that renders none of these may use any marker that its source has.
    plain = plain if any(plain) else [template.source or "", template.tool_source or ""]
    unlike_tags = [x for x in tokens if not TAG.fullmatch(x)]
    spellings = sorted(unlike_tags, key=len, reverse=True)
    finder = re.compile("|".join([*map(re.escape, spellings), TAG.pattern]))

    def around(text: str) -> frozenset[str]:
        sides = [history.partition(text) for history in histories if text in history]
        nearest = (finder.findall(x)[-1:] + finder.findall(y)[:1] for x, _, y in sides)
        return frozenset(marker for pair in nearest for marker in pair)

    turns = {marker for text in plain for marker in (*finder.findall(text), *_headings(text))}
    for history in (x for x in histories if _RESULT in x):
        # Qwen's results are wrapped inside a user's turn. Others have a turn of their own.
        opener = finder.findall(history.partition(_FIRST)[0])[-1:]
        before = history.partition(_RESULT)[0].rpartition(_CALL)[2].rpartition(_FIRST)[2]
        if not (opener and opener[0] in before):
            turns.update(finder.findall(before)[-1:])
    return TemplateMarkers(
        turns=frozenset(marker for marker in turns if not is_inside_an_answer(marker)),
        calls=around(_CALL),
        results=around(_RESULT),
        tools=around(_TOOL),
    )


def _render(template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Message]) -> str:
    """The text is empty if the template refuses such a chat."""
    try:
        return template.render(messages, tools, add_generation_prompt=False)
    except TemplateStopped:
        raise
    except InvalidRequest:
        return ""


def _headings(prompt: str) -> list[str]:
    def before(text: str) -> list[str]:
        start, found, _ = prompt.partition(text)
        last_line = re.split(rf"{TAG.pattern}|probed_\w+|\n(?=\s*\S)", start)[-1]
        return _HEADING.findall(last_line) if found else []

    # Before a system message, such words may be only the template's own prose.
    between_turns = before(_ANSWER) + before(_SECOND)
    return between_turns and between_turns + before(_SYSTEM)
