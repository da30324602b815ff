"""Shows the text beside a call, where a template would drop or refuse it."""

import re
import secrets
from collections.abc import Callable, Sequence

from slipstream_server.text.templates.chat_template import MessageDict


def render_with_call_text(
    render: Callable[[Sequence[MessageDict]], str],
    messages: Sequence[MessageDict],
    opener: str,
    frame: str = "{}",
) -> str:
    """Puts each such text before the marker that opens its calls, where the model wrote it.

    A turn of its own would break the alternation that Mistral's templates insist on. It gets one
    only if there is no `opener`, since bare JSON is a call only at the start of an answer.
    `frame` has any markup that goes around the text.
    """
    mark, texts = secrets.token_hex(8), {}
    turns: list[MessageDict] = []
    for index, message in enumerate(messages):
        if "tool_calls" not in message or not message["content"]:
            turns.append(message)
        elif opener:
            texts[str(index)] = frame.format(message["content"])
            first, *others = message["tool_calls"]
            name = f"{mark}{index}_{first['function']['name']}"
            calls = [first | {"function": first["function"] | {"name": name}}, *others]
            turns.append({**message, "content": "", "tool_calls": calls})
        else:
            turns.append({"role": "assistant", "content": message["content"]})
            turns.append({**message, "content": ""})
    start, *rest = re.split(rf"{mark}(\d+)_", render(turns))
    pieces = [start]
    for key, after in zip(rest[::2], rest[1::2], strict=True):
        before, found, call = pieces.pop().rpartition(opener)
        pieces += [before, texts.pop(key, "") if found else "", found, call, after]
    return "".join(pieces)
