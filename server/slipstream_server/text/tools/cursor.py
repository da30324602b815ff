"""Steps for parsing a text that is still arriving.

A step is a generator that yields whenever the text so far cannot decide it. So a parser made of
them reads as if it had the whole text, and no split of the text can change its result.
"""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # The text that has not been taken yet.
        self.at = 0  # How much of that text has been read.
        self.final = False
        self.is_at_limit = False  # The text ends because the model may write no more.
        self.ran_out = False  # A step has needed a character that the limit cut off.

    def take(self) -> str:
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def drop_rest(self) -> None:
        self.text, self.at = "", 0

    def peek(self) -> Step[str]:
        """The next character, which is empty at the end."""
        while self.at == len(self.text) and not self.final:
            yield
        self.ran_out |= self.is_at_limit and self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Reads any number of one class of characters."""
        start = self.at
        while (yield from self.peek()):
            if not (match := characters.match(self.text, self.at)) or not match[0]:
                break
            self.at = match.end()
        return self.text[start : self.at]

    def accept(self, *words: str) -> Step[bool]:
        """Reads all of the words, each after any whitespace, or reads nothing."""
        start = self.at
        for word in words:
            yield from self.run(SPACE)
            for character in word:
                if (yield from self.peek()) != character:
                    self.at = start
                    return False
                self.at += 1
        return True

    def accept_any(self, *words: str) -> Step[str]:
        """Reads the first of the words that comes next, and returns it. Empty if none does."""
        for word in words:
            if (yield from self.accept(word)):
                return word
        return ""

    def stream_until(self, sink: Sink, *markers: str, keeps_space: bool = False) -> Step[bool]:
        """Streams text up to a marker, or the whitespace before it. False if there was none."""
        finder = _finder(markers) if markers else None
        while True:
            match = finder.search(self.text) if finder else None
            found = bool(match and match[0] in markers)
            is_cut = bool(self.is_at_limit and match and not found and _is_markup(match[0]))
            if not finder or (self.final and not (found or is_cut)):
                self.at = len(self.text)
            else:
                before = self.text[: match.start() if match else None]
                self.at = len(before if keeps_space else before.rstrip())
            sink(self.take())
            if is_cut:
                self.drop_rest()
            if found or self.final:
                return found
            yield

    def json_object(self, sink: Sink | None = None) -> Step[None]:
        """Reads from an opening brace to its match, if any. A sink takes the text as it comes,
        with escapes for the raw line breaks and tabs that models put in strings."""
        depth, quoted, escaped = 0, False, False
        # Outside a string, "<" shows that the model has closed its tag and left a brace open.
        while (character := (yield from self.peek())) and (quoted or character != "<"):
            self.at += 1
            if sink and quoted and not escaped and character < " ":
                sink(self.take()[:-1] + json.dumps(character)[1:-1])
            if quoted:
                quoted, escaped = escaped or character != '"', character == "\\" and not escaped
            else:
                quoted = character == '"'
                depth += (character == "{") - (character == "}")
            if not depth:
                break
            if sink and self.at == len(self.text):
                sink(self.take())
        if sink:
            sink(self.take())

    def accept_cut(self, word: str) -> Step[bool]:
        """Like `accept`, and also reads as much of the word as the text ends with."""
        if (yield from self.accept(word)):
            return True
        # `accept` has waited until the text either differed from the word or ended.
        if cut := word.startswith(self.text[self.at :].lstrip()):
            self.at = len(self.text)
        return cut


def _is_markup(start: str) -> bool:
    """Whether the start of a marker is unlike prose, which "</" and "func" are not."""
    return len(start) > 2 and not start.isalpha()


@functools.cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or an end of the text that could still grow into one."""
    starts = (rf"{re.escape(x[:end])}\Z" for x in markers for end in range(1, len(x)))
    return re.compile("|".join([*map(re.escape, markers), *starts]))
