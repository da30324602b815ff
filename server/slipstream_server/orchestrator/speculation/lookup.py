"""Drafts by finding the latest tokens in a source, and offering what follows them there.

For `ngram` the source is the prompt and the answer so far. For a prediction it is the prediction.
"""

import sys
from collections.abc import Sequence

from slipstream_server.orchestrator.speculation.acceptance import Acceptance, Offer

# An answer that stops copying after a run this long usually resumes within as many tokens.
_COPYING_TOKENS = 8


class Lookup:
    """It scores its guesses against every new token, so it learns at no cost to a step."""

    def __init__(
        self,
        tokens: list[int],  # The sequence's own list, which grows.
        source: Sequence[int],
        lengths: tuple[int, int],  # The fewest and the most tokens to match.
        starts_at: int | None = None,  # The length of `tokens` at which they may begin the source.
    ) -> None:
        self._tokens, self._source = tokens, source
        self._shortest, self._longest = lengths
        self._text = ""  # The source with a character for each token, which `str.find` searches.
        self._seen = len(tokens) if starts_at is None else starts_at
        self._is_matched = starts_at is not None
        self._cursor = 0  # The source's next token, or where the last match ended.
        self._run = 0  # How many guesses in a row were right.
        self._copied_at = -_COPYING_TOKENS  # The length of `tokens` when a long run was last seen.
        self._searched_at = 0
        self._after_search, self._after_hit = Acceptance(0.4), Acceptance(0.7)

    @property
    def is_copying(self) -> bool:
        """Whether the next token is likely to make a match, even if there is none now."""
        return self._seen - self._copied_at < _COPYING_TOKENS

    def offer(self, most: int) -> Offer | None:
        self._follow()
        if not self._is_matched and self._searched_at < self._seen:
            self._search()
        if not self._is_matched:
            return None
        first = self._after_hit if self._run else self._after_search
        length = min(most, len(self._source) - self._cursor)
        return Offer(length, first.chance, self._after_hit.chance)

    def draft(self, length: int) -> tuple[int, ...]:
        return tuple(self._source[self._cursor : self._cursor + length])

    def _follow(self) -> None:
        while self._is_matched and self._seen < len(self._tokens):
            is_hit = self._source[self._cursor] == self._tokens[self._seen]
            (self._after_hit if self._run else self._after_search).record(is_hit)
            self._seen += 1
            self._cursor += is_hit
            self._run = self._run + 1 if is_hit else 0
            self._is_matched = is_hit and self._cursor < len(self._source)
            if self._run >= _COPYING_TOKENS:
                self._copied_at = self._seen
        self._seen = len(self._tokens)

    def _search(self) -> None:
        self._searched_at = self._seen
        self._text += _as_text(self._source[len(self._text) :])
        text, latest = self._text, _as_text(self._tokens[-self._longest :])
        end = len(text) - 1  # A match needs a token after it.
        for length in range(self._shortest, len(latest) + 1):
            # An edit goes on from where it stopped copying, so the search starts there.
            wanted = latest[-length:]
            at = text.find(wanted, max(0, self._cursor - length), end)
            if at < 0 and (at := text.rfind(wanted, 0, end)) < 0:
                break
            self._is_matched, found = True, at + length
        if self._is_matched:
            self._cursor, self._run = found, 0


def _as_text(tokens: Sequence[int]) -> str:
    """Two tokens that share a character could only make a draft that is rejected."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])
