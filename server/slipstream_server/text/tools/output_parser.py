"""Parses a chat's output into reasoning, content and tool calls as it arrives.

Only markup and the whitespace around it are dropped. Text that fails to parse as a tool call is
content, unless the request requires calls.
"""

import json
import re
import uuid
from typing import Literal

from slipstream_server.text.tools.cursor import SPACE, Cursor, Step
from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_ONE,
    CALL_ID,
    CALLS,
    END_ONE,
    SEPARATOR,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import (
    NAME,
    CallArguments,
    CallStart,
    Content,
    Piece,
    Reasoning,
    is_json,
)

CALL_KEYS = ("name", "arguments", "parameters", "type", "id")  # The keys of a call in JSON.
_LINE_BREAKS = re.compile(r"\n*")
_SPARE_BRACES = re.compile(r"[\s}]*")


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.call_count = 0
        self.call_is_cut = False  # The last call's arguments have not ended, or are not JSON.
        self._has_broken_call = False
        self._arguments: list[str] = []  # Of the last call.
        self._spec = spec
        self._names = {tool.name for tool in spec.tools}
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._steps = self._parse()

    def add(self, text: str, *, final: bool) -> list[Piece]:
        """Returns the pieces that the text so far has decided. No piece is empty."""
        self._cursor.text += text
        self._cursor.final = final
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish_reason(
        self, reason: Literal["stop", "length"]
    ) -> Literal["stop", "length", "tool_calls"]:
        """Agents run the calls on "tool_calls", so an answer with a broken one must not say so."""
        whole = self.call_count and not self._has_broken_call
        return "tool_calls" if reason == "stop" and whole else reason

    def _parse(self) -> Step[None]:
        cursor, spec = self._cursor, self._spec
        opening, closing = spec.reasoning_tags
        if spec.reasoning != "never" and (
            (yield from cursor.accept(opening)) or spec.reasoning == "open"
        ):
            yield from self._drop_line_breaks()
            yield from cursor.stream_until(self._add_reasoning, closing)
            yield from cursor.accept(closing)
            yield from self._drop_line_breaks()
        if spec.tools:
            while (yield from self._calls()):
                pass
            # A call can follow content only if it has a marker and the output is not structured.
            openers = () if spec.constraint else spec.call_format.openers
            while (yield from cursor.stream_until(self._add_content, *openers)):
                while (yield from self._calls()):
                    pass
        yield from cursor.stream_until(self._add_content)

    def _drop_line_breaks(self) -> Step[None]:
        yield from self._cursor.run(_LINE_BREAKS)
        self._cursor.take()

    def _calls(self) -> Step[bool]:
        """Parses the calls after one opening marker. If there is none, the text read is content."""
        cursor, called = self._cursor, False
        for call_format in self._spec.call_format.accepted:
            if (yield from cursor.accept(call_format.opener)):
                called = yield from self._opened_calls(call_format)
                if called and call_format.closer:
                    end = cursor.at
                    yield from cursor.run(_SPARE_BRACES)
                    if not (yield from cursor.accept_cut(call_format.closer)):
                        cursor.at = end
                break
        read = cursor.take()
        if not called:
            self._add_content(read)
            return False
        yield from cursor.run(SPACE)
        if not (yield from cursor.peek()):
            cursor.take()  # Whitespace alone is not content.
        cursor.at = 0
        return True

    def _opened_calls(self, call_format: ToolCallFormat) -> Step[bool]:
        if call_format is ToolCallFormat.DEEPSEEK:
            return (yield from self._fenced_calls())
        if call_format is ToolCallFormat.LLAMA:
            if self.call_count:
                yield from self._cursor.accept(";")
        # Whichever their template shows, models write both lists and single calls.
        elif call_format is ToolCallFormat.FUNCTOOLS or (yield from self._cursor.accept("[")):
            return (yield from self._call_list())
        is_bare = call_format.opener == CALLS
        return (yield from self._bare_call() if is_bare else self._json_call())

    def _fenced_calls(self) -> Step[bool]:
        cursor, called = self._cursor, False
        while (yield from cursor.accept(BEGIN_ONE, "function", SEPARATOR)):
            name = yield from cursor.run(NAME)
            yield from cursor.accept("```json")
            if not (called := (yield from self._stream_call(name))):
                break
            yield from cursor.accept_cut("```")
            yield from cursor.accept_cut(END_ONE)
            cursor.take()
        return called

    def _call_list(self) -> Step[bool]:
        while (yield from self._json_call()):
            if not (yield from self._cursor.accept(",")):
                yield from self._cursor.accept("]")
                return True
        return False

    def _bare_call(self) -> Step[bool]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        name = yield from cursor.run(NAME)
        if (yield from cursor.accept(CALL_ID)):
            yield from cursor.run(NAME)
        yield from cursor.accept(ARGS)
        return (yield from self._stream_call(name))

    def _json_call(self) -> Step[bool]:
        cursor, start = self._cursor, self._cursor.at
        if (yield from cursor.accept("{", '"name"', ":", '"')):
            name = yield from cursor.run(NAME)
            if name not in self._names:
                return False
            for key in ('"arguments"', '"parameters"'):
                if (yield from cursor.accept('"', ",", key, ":")) and (
                    yield from self._stream_call(name)
                ):
                    yield from self._close_json_call()
                    return True
        if self._spec.constraint and not self._spec.call_format.opener:
            return False  # Structured output may have a "name" too.
        for key in CALL_KEYS:
            cursor.at = start
            if (yield from cursor.accept("{", f'"{key}"')):
                cursor.at = start
                return (yield from self._whole_call())
        return False

    def _close_json_call(self) -> Step[None]:
        """Mistral's models add an id of their own."""
        cursor = self._cursor
        if (yield from cursor.accept(",", '"id"', ":", '"')):
            yield from cursor.run(NAME)
            yield from cursor.accept('"')
        yield from cursor.accept("}")
        cursor.take()

    def _stream_call(self, name: str) -> Step[bool]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if name not in self._names or (yield from cursor.peek()) != "{":
            return False
        cursor.take()
        self._start_call(name)
        yield from cursor.json_object(self._add_arguments)
        self.call_is_cut = not is_json("".join(self._arguments))
        self._has_broken_call |= self.call_is_cut
        return True

    def _whole_call(self) -> Step[bool]:
        """Buffers a call whose arguments are missing, come before its name, or are a string."""
        cursor = self._cursor
        yield from cursor.run(SPACE)
        start = cursor.at
        yield from cursor.json_object()
        try:
            call = json.loads(cursor.text[start : cursor.at], strict=False)
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
            name, text = str(call.get("name")), json.dumps(arguments, ensure_ascii=False)
        except (ValueError, RecursionError):
            return False
        is_object = isinstance(arguments, dict) and is_json(text)
        if name not in self._names or not is_object or call.keys() - CALL_KEYS:
            return False
        cursor.take()
        self._start_call(name)
        self._add_arguments(text)
        return True

    def _start_call(self, name: str) -> None:
        self._pieces.append(CallStart(self.call_count, f"call_{uuid.uuid4().hex[:24]}", name))
        self.call_count += 1
        self.call_is_cut, self._arguments = False, []

    def _add_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._pieces.append(CallArguments(self.call_count - 1, text))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._pieces.append(Reasoning(text))

    def _add_content(self, text: str) -> None:
        if text and not self._spec.must_call:  # Otherwise the text is a truncated call.
            self._pieces.append(Content(text))
