"""Finds the added tokens that a text spells out."""

import re
from collections.abc import Iterator, Mapping

from slipstream_server.text.tokenizers.special_tokens import AddedToken

_WORD = re.compile(r"\w")


class TokenSplitter:
    """Looks spellings up by length: one pattern for Gemma 3's thousands would try each in turn."""

    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self._tokens = tokens
        self._ids = {added.content: token for token, added in tokens.items() if added.content}
        self._lengths = sorted(set(map(len, self._ids)), reverse=True)
        initials = "".join({re.escape(content[0]) for content in self._ids})
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of added tokens, and the stretches of text around them, none empty."""
        done, strip_next = 0, False
        for match in self._initial.finditer(text):
            at = match.start()
            if at < done or (token := self._longest_at(text, at)) is None:
                continue
            added = self._tokens[token]
            if stretch := _strip(text[done:at], left=strip_next, right=added.lstrip):
                yield stretch
            yield token
            done, strip_next = at + len(added.content), added.rstrip
        if stretch := _strip(text[done:], left=strip_next, right=False):
            yield stretch

    def _longest_at(self, text: str, at: int) -> int | None:
        for length in self._lengths:
            spelling = text[at : at + length]
            if (token := self._ids.get(spelling)) is not None:
                in_word = (at and _WORD.match(text, at - 1)) or _WORD.match(text, at + length)
                if not (in_word and self._tokens[token].single_word):
                    return token
        return None


def _strip(text: str, *, left: bool, right: bool) -> str:
    text = text.lstrip() if left else text
    return text.rstrip() if right else text
