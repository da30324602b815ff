"""Keeps a control token that a user spells out as text, so that it cannot forge a turn.

A mark goes after the spelling's first character. It lasts through the template, and keeps the
tokenizer from finding the token. The tokenizer then drops it, and reads the spelling as plain text.
"""

import itertools
import re
from collections.abc import Iterable, Sequence

from slipstream_server.text.chat_template import Message
from slipstream_server.text.special_tokens import PLAIN_MARK
from slipstream_server.text.tokenizer import Tokenizer

_STRANGERS = ("user", "tool")
# Some tokenizers make a control token even of plain text. There the mark is one that stays.
_ZERO_WIDTH_SPACE = "\u200b"


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template_sources: Sequence[str]) -> None:
        by_mark: dict[str, list[str]] = {PLAIN_MARK: [], _ZERO_WIDTH_SPACE: []}
        for token, spelling in tokenizer.added_spellings.items():
            # Many models leave their turns' and tools' markers without the flag "special".
            is_markup = spelling.strip() and any(spelling in each for each in template_sources)
            if len(spelling) > 1 and (tokenizer.is_special(token) or is_markup):
                marked = spelling[0] + PLAIN_MARK + spelling[1:]
                survives = token in tokenizer.encode(marked, add_special_tokens=False)
                by_mark[_ZERO_WIDTH_SPACE if survives else PLAIN_MARK].append(spelling)
        self._finders = {mark: _first_characters(found) for mark, found in by_mark.items() if found}

    def defuse(self, message: Message) -> Message:
        if message["role"] not in _STRANGERS:
            return message
        return {key: self._plain(x) if isinstance(x, str) else x for key, x in message.items()}

    def _plain(self, text: str) -> str:
        # A user's own mark would hide a spelling from us, and then be dropped.
        text = text.replace(PLAIN_MARK, "\ufffd")
        for mark, finder in self._finders.items():
            text = finder.sub(rf"\g<0>{mark}", text)
        return text


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    """It takes up no more than those, so it also finds one spelling inside another."""
    return re.compile("|".join(f"{first}(?={rest})" for first, rest in _branches(spellings)))


def _branches(words: Iterable[str]) -> Iterable[tuple[str, str]]:
    """Patterns for each first character, and for what may follow it. They form a tree, since a
    flat list would try each of Gemma 3's thousands in turn."""
    for first, group in itertools.groupby(sorted(words), lambda word: word[0]):
        rests = [word[1:] for word in group]
        branches = [] if "" in rests else ["".join(branch) for branch in _branches(rests)]
        yield re.escape(first), f"(?:{'|'.join(branches)})" if branches[1:] else "".join(branches)
