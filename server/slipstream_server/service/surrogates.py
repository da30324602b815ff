"""Replaces lone surrogates, and parts of a character's bytes, with U+FFFD.

A client that counts in UTF-16 or in bytes leaves one when it cuts a text in the middle of an emoji.
That stays in the chat's history, so to refuse it would end the session.
"""

import codecs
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
# The start or the end of a character, or a surrogate, before ASCII or an ellipsis. A run of other
# bytes is a text in another encoding, which must be refused.
_CUT = re.compile(rb"(?:[\xc2-\xf4][\x80-\xbf]{0,2}|[\x80-\xbf]{1,3})(?=[\x00-\x7f]|\xe2\x80\xa6)")
_MOST_CUT_BYTES = 4096  # Each cut costs a call.
_REPLACE_CUTS = "slipstream.replace_cuts"


def _replace_cut(error: UnicodeError) -> tuple[str, int]:
    if isinstance(error, UnicodeDecodeError) and (cut := _CUT.match(error.object, error.start)):
        return "\ufffd", cut.end()
    raise error


codecs.register_error(_REPLACE_CUTS, _replace_cut)


def repair_json(text: bytes) -> bytes:
    return _repair_escapes(text if text.isascii() else _repair_bytes(text))


def _repair_bytes(text: bytes) -> bytes:
    if not 0 < len(text) - len(text.decode(errors="ignore").encode()) <= _MOST_CUT_BYTES:
        return text
    try:
        repaired = text.decode(errors=_REPLACE_CUTS).encode()
    except UnicodeDecodeError:
        return text  # The parser's error names the place.
    _note()
    return repaired


def _repair_escapes(text: bytes) -> bytes:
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
    log.warning("Replacing a part of a character with U+FFFD, in this request and any later one")
