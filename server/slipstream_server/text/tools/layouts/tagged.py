"""Most models' answers: reasoning between two tags, then content, and calls after a marker."""

import re
from collections.abc import Mapping

from slipstream_server.text.grammars.lark import may_have_keys, unenforceable
from slipstream_server.text.grammars.rules import ANY, Rules
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import SPACE, Cursor, Sink, Step
from slipstream_server.text.tools.formats import syntax_of
from slipstream_server.text.tools.formats.json_calls import CALL_KEYS
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat

_LINE_BREAKS = re.compile(r"\n*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_NAMED = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]*)"')


def read(answer: Answer) -> Step[None]:
    cursor, spec, tags = answer.cursor, answer.spec, answer.spec.reasoning_tags
    thinks = spec.reasoning != "never"
    if thinks and ((yield from _opening(answer)) or spec.reasoning == "open"):
        yield from _reasoning(answer)
    # A call can follow content only if it has a marker and the output is not structured.
    openers = spec.call_format.openers if spec.tools and not spec.constraint else ()
    later_tags = tags[:2] if thinks and tags.recurs and not spec.constraint else ()
    while True:
        while spec.tools and (yield from _calls(answer)):
            pass
        if not (yield from cursor.stream_until(answer.add_content, *openers, *later_tags)):
            return
        if later_tags:
            yield from _later_reasoning(answer)


def pass_reasoning(cursor: Cursor, spec: OutputSpec, sink: Sink) -> Step[None]:
    opening, closing = spec.reasoning_tags[:2]
    if spec.reasoning == "open" or (
        spec.reasoning != "never" and (yield from cursor.accept(opening))
    ):
        yield from cursor.stream_until(sink, closing)
        yield from cursor.accept(closing)
        yield from cursor.run(_LINE_BREAKS)
        sink(cursor.take())


def _opening(answer: Answer) -> Step[bool]:
    tags = answer.spec.reasoning_tags
    if (found := (yield from answer.cursor.accept(tags.opening))) and tags.label:
        yield from answer.cursor.accept_cut(tags.label)
    return found


def _reasoning(answer: Answer) -> Step[None]:
    cursor, spec, closing = answer.cursor, answer.spec, answer.spec.reasoning_tags.closing
    yield from _drop_line_breaks(cursor)
    calls = [spec.call_format.opener] if spec.tools and spec.call_format.head else []
    while (yield from cursor.stream_until(answer.add_reasoning, closing, *calls)):
        if (yield from cursor.accept(closing)):
            break
        if (yield from _is_no_draft(cursor, spec.call_format, closing)):
            return
        yield from cursor.accept(*calls)
        answer.add_reasoning(cursor.take())
    yield from _drop_line_breaks(cursor)


def _is_no_draft(cursor: Cursor, call_format: ToolCallFormat, closing: str) -> Step[bool]:
    """Whether calls within the thinking end the answer, which only its end can tell."""
    is_call, cursor.at = (yield from cursor.accept(call_format.opener, call_format.head)), 0
    while is_call and closing not in cursor.text:
        if cursor.final:
            return cursor.text.rstrip().endswith(call_format.closer)
        yield
    return False


def _later_reasoning(answer: Answer) -> Step[None]:
    cursor = answer.cursor
    space = yield from cursor.run(SPACE)
    is_opened = yield from _opening(answer)
    if is_opened or (yield from cursor.accept(answer.spec.reasoning_tags.closing)):
        answer.add_content(space * answer.has_content)
        cursor.take()
    if is_opened:
        answer.add_reasoning("\n\n" * answer.has_reasoning)
        yield from _reasoning(answer)
    cursor.at = 0


def _drop_line_breaks(cursor: Cursor) -> Step[None]:
    yield from cursor.run(_LINE_BREAKS)
    cursor.take()


def _calls(answer: Answer) -> Step[bool]:
    """Parses the calls after one opening marker. If there is none, the text read is content."""
    cursor, called = answer.cursor, False
    for call_format in answer.spec.call_format.accepted:
        if (yield from cursor.accept(call_format.opener)):
            called = yield from syntax_of(call_format).read(answer, call_format)
            if called and call_format.closer:
                end = cursor.at
                yield from cursor.run(_SPARE_BRACES)
                if not (yield from cursor.accept_cut(call_format.closer)):
                    cursor.at = end
            if cursor.ran_out and (call_format.opener or _begins_a_bare_call(answer)):
                cursor.drop_rest()
            break
    text = cursor.take()
    if not called:
        answer.add_content(text)
        return False
    yield from cursor.run(SPACE)
    if not (yield from cursor.peek()):
        cursor.take()  # Whitespace alone is not content.
    cursor.at = 0
    return True


def _begins_a_bare_call(answer: Answer) -> bool:
    """Without a marker, only an earlier call or a tool's name tells a call from other JSON."""
    named = _NAMED.match(answer.cursor.text)
    is_tool = named and named[1] in answer.tools and not answer.spec.constraint
    return bool(answer.call_count or is_tool)


def grammar(rules: Rules, spec: OutputSpec, arguments: Mapping[str, str]) -> str:
    start = rules.rule(_after_reasoning(rules, spec, arguments))
    if spec.reasoning == "never":
        return start
    tag, closing = spec.reasoning_tags[:2]
    opening, reasoning = rules.marker(tag), rf"{rules.text_through(closing)} /\n\n?/?"
    if spec.reasoning == "optional":
        if tag not in rules.special_ids:
            opening = rules.rule(
                opening, "[lazy]"
            )  # Otherwise free text would be the longer match.
        reasoning = f"({opening} {reasoning})?"
    elif tag in rules.special_ids:  # Free text has no special tokens.
        reasoning = f"{opening}? {reasoning}"
    return f"{reasoning} {start}"


def _after_reasoning(rules: Rules, spec: OutputSpec, arguments: Mapping[str, str]) -> str:
    openers = spec.call_format.openers
    if not spec.tools:
        return spec.constraint or ""
    calls = {
        each.opener: rules.rule(syntax_of(each).calls(rules, spec, each, arguments))
        for each in spec.call_format.accepted
    }
    only_calls = " | ".join(f"{rules.marker(opener)} {rest}" for opener, rest in calls.items())
    if spec.must_call:
        return only_calls
    if spec.constraint:
        if not openers and any(tool.strict for tool in spec.tools):
            _refuse_schema_like_a_call(spec.constraint)
        return f"{only_calls} | {rules.rule(spec.constraint)}"
    if openers:
        after_text = (f"{rules.text_through(x, *openers)} {calls[x]}" for x in openers)
        return " | ".join([*after_text, rules.text_without(*openers)])
    like_a_call = rf'\s*\{{\s*"({"|".join(CALL_KEYS)})"{ANY}'
    return f"{only_calls} | {rules.text_unlike(like_a_call)}"


def _refuse_schema_like_a_call(constraint: str) -> None:
    """Without a marker, structured output could parse as a call that breaks its tool's schema."""
    if any(may_have_keys(constraint, "name", key) for key in ("arguments", "parameters")):
        raise unenforceable(
            "this model writes a call as bare JSON, and the schema allows such an object, so "
            "strict tools cannot be held to their schemas. Give a schema that lists other keys"
        )
