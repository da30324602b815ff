"""Compiles grammars and schemas on trial, to learn what they cost and what is wrong with them.

Run these functions in a `Sandbox`, since compiling may take any time and overflow its stack.
"""

import ctypes
import functools
import json
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import llguidance

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.grammars import lark
from slipstream_server.text.grammars.schema_faults import Schema, drop_faults, with_place

T = TypeVar("T")

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_SPECIAL_TOKEN = re.compile(r"<\[\d+\]>")
_SOURCE_LINE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|\n<non-verbose/>", re.DOTALL
)


class Trial(NamedTuple):
    error: str | None
    seconds: float = 0  # Of a processor's time.
    size: int = 0  # In bytes, once it is compiled.
    copy_size: int = 0  # What each completion adds to that.


class Relaxed(NamedTuple):
    error: str | None  # What is wrong with the schema as it was given, and where.
    schema: Schema | None = None  # None if leaving keywords out did not help.
    keywords: Sequence[str] = ()  # Those that were left out.


def try_grammar(grammar: str) -> Trial:
    return _on_a_known_stack(_measure, grammar)


def relax_schemas(schemas: list[Schema]) -> list[Relaxed]:
    return _on_a_known_stack(lambda: list(map(_relax, schemas)))


def _on_a_known_stack(work: Callable[..., T], *arguments: Any) -> T:
    threading.stack_size(lark.CHECKING_STACK_BYTES)
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


def _measure(grammar: str) -> Trial:
    """Does what a replica will. A vocabulary of bytes changes the cost by little."""
    start, before = time.process_time(), _heap_bytes()
    if isinstance(matcher := _compile(_SPECIAL_TOKEN.sub("<[256]>", grammar)), str):
        faults = (x for each in lark.schemas_of(grammar) for x in drop_faults(each, _error_of))
        return Trial(with_place(matcher, faults))
    matcher.compute_bitmask()
    seconds, compiled = time.process_time() - start, _heap_bytes()
    _copy = matcher.deep_copy()
    return Trial(None, seconds, max(0, compiled - before), max(0, _heap_bytes() - compiled))


def _relax(schema: Schema) -> Relaxed:
    if not (error := _error_of(json.dumps(schema))):
        return Relaxed(None)
    faults = drop_faults(schema, _error_of)
    relaxed = None if _error_of(json.dumps(schema)) else schema
    return Relaxed(with_place(error, faults), relaxed, sorted({x.keyword for x in faults}))


def _error_of(schema: str) -> str | None:
    try:
        compiled = _compile(lark.grammar_of(lark.json_expression(json.loads(schema))))
    except InvalidRequest as error:
        return str(error).removeprefix(lark.UNENFORCEABLE)
    return compiled if isinstance(compiled, str) else None


def _compile(grammar: str) -> llguidance.LLMatcher | str:
    try:
        matcher = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)
    except MemoryError:
        raise
    except BaseException as panic:  # One from Rust is no Exception.
        return str(panic) or "it cannot be compiled"
    # The client never saw the Lark text that the message quotes.
    error = " ".join(_SOURCE_LINE.sub("", matcher.get_error()).split())
    return lark.in_plain_words(error) or matcher


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    """Its first special token is 256."""
    return llguidance.LLTokenizer("byte")


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo`, whose ints are wide enough for a sandbox's memory."""

    _fields_ = (("ints", ctypes.c_int * 10),)


def _heap_bytes() -> int:
    """Unlike resident memory, this falls when an earlier grammar is freed."""
    info = ctypes.CFUNCTYPE(_HeapInfo)(("mallinfo", ctypes.CDLL(None)))()
    return int(info.ints[4] + info.ints[7])  # hblkhd and uordblks: mapped, and in the arenas.
