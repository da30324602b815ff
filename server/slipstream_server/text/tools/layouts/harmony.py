"""gpt-oss's Harmony, in which an answer is a series of messages, each on a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble, which is content<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>content<|return|>

The prompt has the first `<|start|>assistant`. A recipient may also come before the channel. Models
often damage a header, so every part of one is optional here, and whatever is left over is text.
"""

import re
from collections.abc import Mapping

from slipstream_server.text.grammars.rules import Rules, literal
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import SPACE, Cursor, Sink, Step
from slipstream_server.text.tools.output_spec import (
    CHANNEL,
    CONSTRAIN,
    END,
    HAND_OVER,
    MESSAGE,
    RETURN,
    START,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import NAME

_ENDS = (END, HAND_OVER, RETURN)
_MARKERS = ToolCallFormat.HARMONY.markers
_NAMESPACE = "functions."
_NO_TOOLS = ("", "all", "assistant", "user")  # As recipients.
_WORD = re.compile(r"[^\s<]*")


def read(answer: Answer) -> Step[None]:
    cursor, spec = answer.cursor, answer.spec
    channel, recipient = ("final", "") if spec.is_continued else (yield from _header(cursor))
    while not cursor.ran_out:  # A header that the limit cut short holds no text.
        header, name = cursor.take(), recipient.removeprefix(_NAMESPACE)
        name = recipient if name not in answer.tools else name
        if name in answer.tools and (header.endswith(MESSAGE) or (yield from cursor.peek()) == "{"):
            yield from _call(answer, name)
        elif recipient not in _NO_TOOLS:
            answer.add_content("\n\n" * answer.has_content + f"to={recipient}")
            yield from _text(cursor, answer.add_content, " ")
        elif channel == "analysis" and spec.reasoning != "never":
            yield from _text(cursor, answer.add_reasoning, "\n\n" * answer.has_reasoning)
        elif channel == "final" and spec.constraint:  # Its strings may spell any marker.
            yield from cursor.stream_until(answer.add_content)
        else:
            yield from _text(cursor, answer.add_content, "\n\n" * answer.has_content)
        if not cursor.text:
            return
        channel, recipient = yield from _header(cursor, channel)


def pass_reasoning(cursor: Cursor, spec: OutputSpec, sink: Sink) -> Step[None]:
    if not spec.is_continued:
        yield from cursor.stream_until(sink, f"{CHANNEL}final")
        yield from _header(cursor)
        sink(cursor.take())


def _header(cursor: Cursor, channel: str = "") -> Step[tuple[str, str]]:
    """The channel and the recipient. `channel` holds on if the last message has not ended."""
    recipient = ""
    while not (yield from cursor.accept(MESSAGE)):
        if (yield from cursor.accept(START)):
            yield from cursor.accept_cut("assistant")
            channel = ""
        elif (yield from cursor.accept(CHANNEL)):
            channel = yield from cursor.accept_any("analysis", "commentary", "final")
        elif (yield from cursor.accept(CONSTRAIN)):
            yield from cursor.accept_cut("json")
        elif not recipient and (yield from cursor.accept("to=")):
            recipient = yield from cursor.run(NAME)
        elif not recipient and (yield from cursor.accept_any(*_ENDS)):
            channel = ""
        elif not (yield from _last_word(cursor, bool(recipient))):
            break
    return channel, recipient


def _last_word(cursor: Cursor, has_recipient: bool) -> Step[bool]:
    """Reads a content type, a slip in a channel's name, or what the end has left of a header."""
    if not (start := cursor.at):
        return False
    yield from cursor.run(SPACE)
    word = yield from cursor.run(_WORD)
    end = cursor.at
    is_markup = yield from cursor.accept_any(MESSAGE, *[CHANNEL, CONSTRAIN] * has_recipient)
    is_cut = cursor.text[:start].endswith(CHANNEL) and any(
        name.startswith(cursor.text[start:]) for name in ("analysis", "commentary", "final")
    )
    cursor.at = end if word and (is_markup or is_cut) else start
    return cursor.at > start


def _text(cursor: Cursor, sink: Sink, separator: str) -> Step[None]:
    """The separator comes first, unless there is no text."""

    def add(text: str) -> None:
        nonlocal separator
        if text:
            sink(separator + text)
            separator = ""

    yield from cursor.stream_until(add, *_MARKERS)


def _call(answer: Answer, name: str) -> Step[None]:
    cursor = answer.cursor
    yield from cursor.run(SPACE)
    cursor.take()
    answer.start_call(name)
    if (yield from cursor.peek()) == "{":
        yield from cursor.json_object(answer.add_arguments)
    yield from answer.add_rest_of_call(*_MARKERS)
    answer.end_call()


def grammar(rules: Rules, spec: OutputSpec, arguments: Mapping[str, str]) -> str:
    start, channel, constrain, message, end = map(
        rules.marker, (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    content = rules.rule(spec.constraint or rules.text_without(*_MARKERS))
    if spec.is_continued:
        return content
    role = f'{start} "assistant"'
    as_json = rules.rule(f'(" " {constrain} "json" | " " "json")? {message}')
    calls_channel = rules.rule(f'{channel} ("commentary" | "analysis")')
    # A preamble is content, so it must not come before a forced call or structured output.
    asides = ['"analysis"'] * (spec.reasoning != "never")
    asides += ['"commentary"'] * (not spec.must_call and not spec.constraint)
    aside = (
        f"{channel} ({' | '.join(asides)}) {message} {rules.text_through(END, *_MARKERS)} {role}"
    )
    endings = (
        []
        if spec.must_call
        else [f'{channel} "final" (" " {constrain} "json")? {message} {content}']
    )
    if arguments:
        each = (
            f"({to} {calls_channel} | {calls_channel} {to}) {as_json} {rule}"
            for name, rule in arguments.items()
            for to in [f'" " {literal(f"to={_NAMESPACE}{name}")}']
        )
        call = rules.rule(" | ".join(each))
        endings.append(f"{call} ({end} {role} {call})*" if spec.parallel else call)
    return f"({role})? {f'({aside})*' if asides else ''} ({' | '.join(endings)})"
