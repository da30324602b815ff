"""Reads a user's prompts, chats or logged requests, and names what it cannot use."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slipstream_bench.load import dataset_fields as names
from slipstream_bench.load.client import Content, LoadMessage, Tools
from slipstream_bench.load.dataset_chats import as_text, messages_of, text_of, tools_of
from slipstream_bench.load.dataset_fields import decoded, fields_of, is_chat, is_ids
from slipstream_bench.load.dataset_files import LineError, records_of
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

Json = dict[str, Any]

# These only label a record, or say how it travelled.
_LABEL = re.compile(r"(.*_)?id|method|url|stream|stream_options|ignore_eos|")
_NESTED = (*names.CHATS, *names.LISTS, *names.TOOLS, *names.WRAPPERS)
_MOSTLY_TEXT = (*names.PROMPTS, *names.SYSTEMS, *names.ANSWERS)
_OTHER_ROUTE = re.compile(r"/v1/(embeddings|moderations|rerank|score|images|audio|videos)\b")
_MISSING = ("n/a", "na", "nan", "none", "null")  # Tables write these for a number that they lack.
_NAMES_SHOWN, _NAME_LENGTH = 12, 40


class Exchange(NamedTuple):
    prompt: Content
    answer: str | int | None  # Its text, or its length.


class Dialogue(NamedTuple):
    system: str
    exchanges: tuple[Exchange, ...]
    # A chat that awaits an answer is a logged request. These are its messages after `system`.
    request: tuple[LoadMessage, ...] = ()
    tools: Tools = ()
    strays: int = 0  # The messages that belong to no exchange, such as calls and their results.
    left_out: tuple[str, ...] = ()  # The settings and parts that no request of ours can carry.


def read_dataset(path: Path) -> list[Dialogue]:
    """A record without a prompt is returned with no exchanges, so that a result can count it."""
    dialogues, unused = list[Dialogue](), set[str]()
    lacking: list[int] = []  # The lines of the records that have no field for a prompt.
    try:
        for line, record in records_of(path):
            try:
                if not (fields := _fields(record)).keys() & {*names.ASKING}:
                    lacking.append(line)
                dialogues += _dialogues(fields)
            except (ValueError, RecursionError) as error:
                raise LineError(line, error) from error
            unused |= {name for name, value in fields.items() if not _is_blank(value)}
        if lacking and len(lacking) == len(dialogues):
            raise LineError(lacking[0], f"the record has none of {', '.join(names.ASKING)}")
    except LineError as error:
        raise SetupError(f"{path}, {error}") from error
    if not any(dialogue.exchanges for dialogue in dialogues):
        raise SetupError(f"{path} holds no prompts to generate from")
    if unused := {name for name in unused - names.SETTINGS if not _LABEL.fullmatch(name)}:
        log.warning("%s: these fields are not used: %s", path, listed(unused))
    return dialogues


def has_text(dialogues: Sequence[Dialogue]) -> bool:
    """A data set of token ids alone needs no tokenizer."""
    return any(isinstance(y.prompt, str) for x in dialogues for y in x.exchanges)


def digest_of(dialogues: Sequence[Dialogue]) -> str:
    """Is the same for the same prompts and answers, however their file was saved."""
    digest = hashlib.sha256()
    for x in dialogues:
        digest.update(
            msgspec.json.encode([x.system, x.exchanges, x.request, x.tools], order="sorted")
        )
    return digest.hexdigest()


def listed(found: set[str]) -> str:
    """The names are the user's text, so they are bounded and kept on one line."""
    shown = [json.dumps(name[:_NAME_LENGTH])[1:-1] for name in sorted(found)[:_NAMES_SHOWN]]
    return ", ".join(shown) + f" and {len(found) - len(shown)} more" * (len(found) > len(shown))


def _is_blank(value: Any) -> bool:
    """A table's empty cell means what a null does, and so does the NaN that pandas has for it."""
    if isinstance(value, float):
        return math.isnan(value)
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _fields(record: Any) -> Json:
    """Returns the record's fields, with those of its wrappers among them."""
    fields = fields_of({"prompt": record} if isinstance(record, str | list) else record, "a record")
    # A table's cell holds a list or an object as text, and a log may hold a body so.
    for name in fields.keys() & {*_NESTED, *_MOSTLY_TEXT}:
        if isinstance(fields[name], str):
            value = decoded(fields[name])
            is_known = names.is_reply(value) if name == "response" else names.is_parts(value)
            if name in _NESTED or is_known or is_chat(value):
                fields[name] = value
    if isinstance(reply := fields.get("response"), dict):
        body = reply.get("body", reply)
        if isinstance(body, dict) and body.get("usage"):
            fields |= {"response": None, "usage": body["usage"]}
    for name in names.WRAPPERS:
        if isinstance(fields.get(name), dict):
            inner = _fields(fields.pop(name))
            fields |= {x: y for x, y in inner.items() if _is_blank(fields.get(x))}
    return fields


def _take(fields: Json, group: Sequence[str], kind: Any = object) -> tuple[str, Any]:
    """Removes the first field of the group that has a value of this kind, and returns it."""
    for name in group:
        if not _is_blank(value := fields.get(name)) and isinstance(value, kind):
            return name, fields.pop(name)
    return "", None


def _length(fields: Json) -> int | None:
    """Logs have 0 for a request that failed, and -1 for one without a limit."""
    taken = [_take(fields, [name], str | int | float) for name in names.LENGTHS if name in fields]
    for name, value in ((name, str(value).strip()) for name, value in taken):
        if value.lower() in _MISSING:
            continue
        if not re.fullmatch(r"(-1|0*[0-9]{1,9})([.,]00?)?", value):
            raise ValueError(f"{name} must be a whole number from 1 up, not {value[:40]!r}")
        if (length := int(re.split("[.,]", value)[0])) > 0:
            return length
    return None


def _dialogues(fields: Json) -> Iterator[Dialogue]:
    """Removes the fields that it uses. A list of prompts gives a dialogue for each."""
    if _OTHER_ROUTE.match(str(fields.get("url"))) or not fields.keys() & {*names.ASKING}:
        yield Dialogue("", ())
        return
    left_out, length = set[str](), _length(fields)
    name, asked = _take(fields, (*names.CHATS, *names.PROMPTS))
    answer = _take(fields, names.ANSWERS, str | int | float | list)[1]
    if is_chat(answer) and not length:
        answer = as_text(messages_of(answer, "the answer", left_out), ())
    answer = length or (answer if answer is None else names.sendable(str(answer)))
    many = isinstance(asked, list) and all(isinstance(x, str) or is_ids(x) for x in asked)
    prompts = asked if many and name not in (*names.CHATS, "turns") else [asked or []]
    opening, tools = [], Tools()
    if not is_ids(prompts[0]):  # Token ids can be joined with no text.
        if system := _take(fields, names.SYSTEMS, str | list)[1]:
            opening.append(LoadMessage("system", text_of(system, "system", left_out)))
        tools = tools_of(_take(fields, names.TOOLS, list)[1] or [], left_out)
    extras = ("input", "context") if name == "instruction" else ("context",)  # Alpaca and Dolly.
    for prompt in prompts:
        if is_ids(prompt):
            if min(prompt) < 0 or max(prompt) >= 2**31:
                raise ValueError(f"{name} holds a number that is no token id")
            messages = [LoadMessage("user", prompt)]
        elif name in names.CHATS or is_chat(prompt):
            messages = messages_of(prompt, name, left_out)
        elif name == "turns" and isinstance(prompt, list):  # As in MT-Bench.
            turns = (x.get("content") if isinstance(x, dict) else x for x in prompt)
            messages = [LoadMessage("user", text_of(x, "a turn", left_out)) for x in turns]
        elif name in names.LISTS:
            items = "texts" if name == "turns" else "whole numbers"
            raise ValueError(f"{name} must be a list of {items}, not {json.dumps(prompt)[:40]}")
        else:
            more = filter(None, (_take(fields, [extra], str)[1] for extra in extras))
            text = "\n".join(text_of(x, name, left_out) for x in (prompt, *more))
            messages = [LoadMessage("user", text)]
        # ShareGPT's chats are transcripts, even those that break off after a question.
        is_logged = name == "messages" or (name not in names.CHATS and is_chat(prompt))
        left_out |= {x for x in names.SETTINGS & fields.keys() if not _is_blank(fields[x])}
        dialogue = _in_turns([*opening, *messages], length, answer, is_logged=is_logged)
        yield dialogue._replace(tools=tools, left_out=tuple(sorted(left_out)))


def _in_turns(
    messages: list[LoadMessage], length: int | None, answer: str | int | None, *, is_logged: bool
) -> Dialogue:
    """`length` is that of every answer. `answer` is the last one, if no message gives it."""
    start = next((at for at, x in enumerate(messages) if x.role != "system"), len(messages))
    system, rest = "\n".join(str(x.content) for x in messages[:start]), messages[start:]
    exchanges, strays = list[Exchange](), 0
    for role, content, more in rest:
        is_answer = role == "assistant" and "tool_calls" not in more
        if role == "user" and not _is_blank(content):
            exchanges.append(Exchange(content, None))
        elif is_answer and exchanges and exchanges[-1].answer is None:
            exchanges[-1] = exchanges[-1]._replace(answer=str(content))
        else:
            strays += 1
    if not exchanges:
        return Dialogue("", ())
    is_request = is_logged and rest[-1].role != "assistant"
    if is_request or exchanges[-1].answer is None:
        exchanges[-1] = exchanges[-1]._replace(answer=answer)
    exchanges = [x._replace(answer=length or x.answer) for x in exchanges]
    return Dialogue(system, tuple(exchanges), tuple(rest) * is_request, strays=strays)
