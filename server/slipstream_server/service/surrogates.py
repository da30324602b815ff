"""Replaces lone surrogates with U+FFFD.

A client that counts in UTF-16 leaves one when it cuts a text in the middle of an emoji. That stays
in the chat's history, so to refuse it would end the session.
"""

import functools
import logging
import re
from typing import Any

log = logging.getLogger(__name__)

_SURROGATE = re.compile("[\ud800-\udfff]")
# A high surrogate with no low one after it, or a low one with no high one before it.
_LONE_ESCAPE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)


def repair_json(text: bytes) -> bytes:
    if b"\\ud" not in text and b"\\uD" not in text:
        return text
    # Once no backslash is escaped by another, each one starts an escape.
    repaired, count = _LONE_ESCAPE.subn(rb"\\ufffd", text.replace(b"\\\\", rb"\u005c"))
    if not count:
        return text
    _note()
    return repaired


def repair_text(text: str) -> str:
    if text.isascii() or not _SURROGATE.search(text):
        return text
    _note()
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repair_value(value: Any, depth: int) -> Any:
    """For JSON's types in Python. It stops `depth` levels down, since a list may hold itself."""
    if isinstance(value, str):
        return repair_text(value)
    if isinstance(value, list) and depth:
        return [repair_value(each, depth - 1) for each in value]
    if isinstance(value, dict) and depth:
        return {repair_value(key, 0): repair_value(x, depth - 1) for key, x in value.items()}
    return value


@functools.cache
def _note() -> None:
    log.warning("Replacing half a surrogate pair with U+FFFD, in this request and any later one")
