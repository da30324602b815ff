"""Calls whose arguments are JSON, in the wrappers of Hermes, Llama, Mistral and others."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_server.text.grammars.lark import json_expression
from slipstream_server.text.grammars.rules import GAP, Rules, literal
from slipstream_server.text.grammars.schema_branches import Branches
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import SPACE, Step
from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_ONE,
    CALL_ID,
    CALLS,
    END_ONE,
    END_THINK,
    SEPARATOR,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import NAME, is_json

CALL_KEYS = ("name", "arguments", "parameters", "type", "id")  # The keys of a call in JSON.


def read(answer: Answer, call_format: ToolCallFormat) -> Step[bool]:
    if call_format is ToolCallFormat.DEEPSEEK:
        return (yield from _fenced_calls(answer))
    if call_format is ToolCallFormat.LLAMA:
        if answer.call_count:
            yield from answer.cursor.accept(";")
    # Whichever their template shows, models write both lists and single calls.
    elif call_format is ToolCallFormat.FUNCTOOLS or (yield from answer.cursor.accept("[")):
        return (yield from _call_list(answer))
    is_bare = call_format.opener == CALLS
    return (yield from _bare_call(answer) if is_bare else _json_call(answer))


def _fenced_calls(answer: Answer) -> Step[bool]:
    cursor, called = answer.cursor, False
    while (yield from cursor.accept(BEGIN_ONE, "function", SEPARATOR)):
        name = yield from cursor.run(NAME)
        yield from cursor.accept("```json")
        if not (called := (yield from _stream_call(answer, name))):
            break
        yield from cursor.accept_cut("```")
        yield from cursor.accept_cut(END_ONE)
        cursor.take()
    return called


def _call_list(answer: Answer) -> Step[bool]:
    while (yield from _json_call(answer)):
        if not (yield from answer.cursor.accept(",")):
            yield from answer.cursor.accept("]")
            return True
    return False


def _bare_call(answer: Answer) -> Step[bool]:
    cursor = answer.cursor
    yield from cursor.run(SPACE)
    name = yield from cursor.run(NAME)
    if (yield from cursor.accept(CALL_ID)):
        yield from cursor.run(NAME)
    yield from cursor.accept(ARGS)
    return (yield from _stream_call(answer, name))


def _json_call(answer: Answer) -> Step[bool]:
    cursor, start = answer.cursor, answer.cursor.at
    if (yield from cursor.accept("{", '"name"', ":", '"')):
        name = yield from cursor.run(NAME)
        if name not in answer.tools:
            return False
        for key in ('"arguments"', '"parameters"'):
            if (yield from cursor.accept('"', ",", key, ":")) and (
                yield from _stream_call(answer, name)
            ):
                yield from _close_json_call(answer)
                return True
    if answer.spec.constraint and not answer.spec.call_format.opener:
        return False  # Structured output may have a "name" too.
    for key in CALL_KEYS:
        cursor.at = start
        if (yield from cursor.accept("{", f'"{key}"')):
            cursor.at = start
            return (yield from _whole_call(answer))
    return False


def _close_json_call(answer: Answer) -> Step[None]:
    """Mistral's models add an id of their own."""
    cursor = answer.cursor
    if (yield from cursor.accept(",", '"id"', ":", '"')):
        yield from cursor.run(NAME)
        yield from cursor.accept('"')
    yield from cursor.accept("}")
    cursor.take()


def _stream_call(answer: Answer, name: str) -> Step[bool]:
    cursor = answer.cursor
    yield from cursor.run(SPACE)
    if name not in answer.tools or (yield from cursor.peek()) != "{":
        return False
    cursor.take()
    answer.start_call(name)
    yield from cursor.json_object(answer.add_arguments)
    answer.end_call()
    return True


def _whole_call(answer: Answer) -> Step[bool]:
    """Buffers a call whose arguments are missing, come before its name, or are a string."""
    cursor = answer.cursor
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
    if name not in answer.tools or not is_object or call.keys() - CALL_KEYS:
        return False
    cursor.take()
    answer.start_call(name)
    answer.add_arguments(text)
    return True


def arguments(rules: Rules, schema: Branches) -> str:
    return rules.rule(json_expression(schema.root))


def calls(
    rules: Rules, spec: OutputSpec, call_format: ToolCallFormat, arguments: Mapping[str, str]
) -> str:
    opener, closer = map(rules.marker, (call_format.opener, call_format.closer))
    call = rules.rule(" | ".join(_call(rules, spec, call_format, *x) for x in arguments.items()))

    def several(each: str, between: str) -> str:
        return f"{each} ({between} {each})*" if spec.parallel else each

    listed = several(call, '"," " "') + ' "]"'
    match call_format:
        case ToolCallFormat.HERMES:
            return several(f"{GAP} {call} {GAP} {closer}", f"{GAP} {opener}")
        case ToolCallFormat.LLAMA:
            return several(call, '";" " "')
        case ToolCallFormat.MISTRAL:
            return several(call, opener)
        case ToolCallFormat.DEEPSEEK:
            begin, separator, end = map(rules.marker, (BEGIN_ONE, SEPARATOR, END_ONE))
            fenced = f'{begin} "function" {separator} {call} {GAP} "```" {end}'
            return f"{several(fenced, GAP)} {closer}"
        case ToolCallFormat.FUNCTOOLS:
            return listed
        case ToolCallFormat.PHI:
            return f'{GAP} ("[" {listed} | {call}) {closer}?'
        case _:
            return f'{GAP} "[" {listed}'


def _call(
    rules: Rules, spec: OutputSpec, call_format: ToolCallFormat, name: str, arguments: str
) -> str:
    if call_format is ToolCallFormat.DEEPSEEK:
        return literal(f"{name}\n```json\n") + f" {arguments}"
    if call_format is ToolCallFormat.MISTRAL:
        own_id = f"({rules.marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        # Only the models that were taught to write an id have a token for it.
        own_id = own_id if CALL_ID in rules.special_ids else ""
        return f"{literal(name)} {own_id} {rules.marker(ARGS)} {arguments}"
    key = "parameters" if call_format is ToolCallFormat.LLAMA else "arguments"
    head = ["{", '"name"', ":", " ", f'"{name}"', ",", " ", f'"{key}"', ":", " "]
    # A call without a marker starts as content may, and the lexer must keep both possible. So
    # split it into JSON's lexemes if the content is JSON, and otherwise make it one lexeme.
    start = " ".join(map(literal, head))
    if not spec.constraint:
        breaks = r"/\n\n?/?" if call_format is ToolCallFormat.LLAMA else ""
        start = rules.terminal(f"{breaks} {start}")
    elif call_format is ToolCallFormat.LLAMA:
        # JSON content that starts with "name" too takes this space as its own whitespace.
        start = start.replace('":" " "', '":" " "?', 1)
    own_id = r'/, "id": "[a-zA-Z0-9]{9}"/?' * (call_format is ToolCallFormat.MISTRAL_LIST)
    return f'{start} {arguments} {own_id} "}}"'


def spell(call_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    opener, closer = call_format.opener, call_format.closer
    pairs = [(each["name"], _json(each["arguments"])) for each in functions]
    key = "parameters" if call_format is ToolCallFormat.LLAMA else "arguments"
    objects = [f'{{"name": {_json(name)}, "{key}": {arguments}}}' for name, arguments in pairs]
    match call_format:
        case ToolCallFormat.HERMES:
            return "\n".join(f"{opener}\n{each}\n{closer}" for each in objects)
        case ToolCallFormat.LLAMA:
            return "; ".join(objects)
        case ToolCallFormat.MISTRAL:
            return "".join(f"{opener}{name}{ARGS}{arguments}" for name, arguments in pairs)
        case ToolCallFormat.DEEPSEEK:
            calls = (
                f"{BEGIN_ONE}function{SEPARATOR}{name}\n```json\n{arguments}\n```{END_ONE}"
                for name, arguments in pairs
            )
            return opener + "\n".join(calls) + closer
        case _:
            return f"{opener.removesuffix('[')}[{', '.join(objects)}]{closer}"


def _json(value: Any) -> str:
    """Escapes the end of thinking, since templates drop all that comes before it in an answer."""
    return json.dumps(value, ensure_ascii=False).replace(END_THINK, END_THINK.replace("/", r"\/"))
