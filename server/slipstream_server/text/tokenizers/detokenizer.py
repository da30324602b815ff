"""Tokens to text as they arrive. Any split of the same tokens joins to the same text."""

import codecs
from collections.abc import Sequence

from slipstream_server.text.tokenizers.base import Tokenizer


def _replace_each_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ufffd" * (error.end - error.start), error.end


_REPLACE_EACH_BYTE = "slipstream.replace_each_byte"
codecs.register_error(_REPLACE_EACH_BYTE, _replace_each_byte)


class Detokenizer:
    """Holds back only the bytes of an unfinished character."""

    def __init__(
        self, tokenizer: Tokenizer, *, starts_text: bool, keep_special: bool = False
    ) -> None:
        """`starts_text` is for a text of its own, such as a chat answer, and not a continuation."""
        self._tokenizer = tokenizer
        self._keep_special = keep_special
        self._at_start = starts_text
        self._errors = _REPLACE_EACH_BYTE if tokenizer.replaces_each_byte else "replace"
        self._held = b""
        self._whole_texts = tokenizer.whole_texts

    def add(self, token: int) -> str:
        is_plain = not (self._held or self._at_start)
        if is_plain and token in self._whole_texts:
            return self._whole_texts[token]
        special = self._tokenizer.is_special(token)
        if special and not self._keep_special:
            return self.flush() if self._tokenizer.replaces_each_byte else ""
        if self._at_start and not special:
            opening = self._tokenizer.opening_bytes(token)
            self._at_start = opening is None
            raw = self._held + (opening or b"")
        else:
            raw = self._held + self._tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(raw, self._errors)
        self._held = raw[used:]
        if is_plain and not (special or self._held):
            self._whole_texts[token] = text
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors=self._errors)


class StopStrings:
    """Cuts a text before the first stop string to be completed, the longest if several are.

    Holds back only an ending that could still grow into one.
    """

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        """With `include`, the cut is after the stop string."""
        self._include = include
        self.found = False
        self.match = ""  # The one that was found.
        self._stops = stops
        self._held = ""
        # Where in the held text each stop string could still start. These only move forward, so no
        # position is tried again for every token, however long the stop strings are.
        self._starts = [0] * len(stops)

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text, pairs = self._held + text, list(zip(self._stops, self._starts, strict=True))
        if ends := [(at + len(x), at) for x, start in pairs if (at := text.find(x, start)) >= 0]:
            self.found, self._held = True, ""
            end, start = min(ends)
            self.match = text[start:end]
            return text[: end if self._include else start]
        starts = [_possible_start(text, stop, start) for stop, start in pairs]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str, earliest: int) -> int:
    """The first index from which `text` is the beginning of `stop`, or else its length."""
    at = max(earliest, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
