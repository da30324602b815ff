"""Finds the messages that a template leaves out of a prompt.

A search for their texts could not: a template may escape or edit a text, and a short one may be
in the prompt by chance. So a copy of the chat is rendered too, with a tag at the ends of each text.
"""

import re
from collections.abc import Sequence

from slipstream_server.text.templates.chat_template import MessageDict
from slipstream_server.text.tools.types import Tool

THE_TOOLS = "the tools"
_PREFIX = "9471530862"  # Digits pass through every filter unchanged.
_TAG = re.compile(rf"{_PREFIX}\d{{9}}")


class Trace:
    def __init__(self, messages: Sequence[MessageDict], tools: Sequence[Tool]) -> None:
        self._parts: dict[str, str] = {}  # What each tag stands for.
        self.messages = [self._tagged(each, number) for number, each in enumerate(messages, 1)]
        self.tools = [Tool(tool.name + self._tag(THE_TOOLS)) for tool in tools[:1]]

    def missing_from(self, prompt: str) -> str | None:
        """Names the first part that is not in a prompt that was made from the tagged copy."""
        found = set(_TAG.findall(prompt))
        return next((part for tag, part in self._parts.items() if tag not in found), None)

    def _tagged(self, message: MessageDict, number: int) -> MessageDict:
        tagged, place = dict(message), f"message {number}, whose role is {message['role']}"

        def with_tag(call: MessageDict) -> MessageDict:
            name = call["function"]["name"] + self._tag(f"a call of {place}")
            return {**call, "function": {**call["function"], "name": name}}

        if text := message["content"].strip():
            part = f"text of {place}"
            # An answer may begin with thinking, which templates drop on purpose.
            start = "" if message["role"] == "assistant" else self._tag(part)
            tagged["content"] = start + text + self._tag(part)
        if "tool_calls" in message:
            tagged["tool_calls"] = list(map(with_tag, message["tool_calls"]))
        return tagged

    def _tag(self, part: str) -> str:
        tag = f"{_PREFIX}{len(self._parts):09}"
        self._parts[tag] = part
        return tag
