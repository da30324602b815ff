"""Collects the rules of one grammar.

llguidance's lexer takes the longest match and never goes back, unless a rule is lazy.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence

from slipstream_server.text.grammars.lark import grammar_of, unenforceable

ANY = "(?s:.*)"
GAP = r"/[ \n]/?"
_STATE_BITS = 64  # Of the parameter that llguidance lets a rule have.


class Rules:
    def __init__(
        self, special_ids: Mapping[str, int], max_size: int, quotable: Collection[str] = ()
    ) -> None:
        """`special_ids` has the markers that are special tokens. Free text may spell the
        `quotable` ones, since the parser can tell those from their tokens."""
        self.special_ids = special_ids
        self._max_size = self._room = max_size
        self._quotable = quotable
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return grammar_of(start, *self._lines)

    def rule(self, expression: str, attributes: str = "") -> str:
        self.define(name := self.reserve(), expression, attributes)
        return name

    def reserve(self) -> str:
        """The name of a rule that `define` will give, so that rules can refer to each other."""
        self._lines.append("")
        return f"part_{len(self._lines) - 1}"

    def define(self, name: str, expression: str, attributes: str = "") -> None:
        self._lines[int(name.removeprefix("part_"))] = self._line(name + attributes, expression)

    def terminal(self, expression: str) -> str:
        name = f"PART_{len(self._lines)}"
        self._lines.append(self._line(name, expression))
        return name

    def marker(self, marker: str) -> str:
        if marker in self.special_ids:
            return f"<[{self.special_ids[marker]}]>"
        return marker and literal(marker)

    def text_through(self, marker: str, *others: str) -> str:
        """Text that ends with the marker, and has none of the others before it."""
        if marker in self.special_ids:
            return f"{self.text_without(marker, *others)} {self.marker(marker)}"
        before = self.text_without(*others) if {*others} - {marker} else f"/{ANY}/"
        return self.rule(f"{before} {literal(marker)}", "[lazy]")

    def text_without(self, *markers: str) -> str:
        return self.terminal("/(?s:.+)/" + self.lacking(*markers)) + "?"

    def text_unlike(self, pattern: str) -> str:
        return self.terminal(f"/(?s:.+)/ & ~/{pattern}/") + "?"

    def lacking(self, *markers: str) -> str:
        """What to add to a terminal, so that it does not spell a marker in plain tokens."""
        any_of = "|".join(re.escape(x) for x in markers if x not in self._quotable)
        return any_of and " & ~/{0}({1}){0}/".format(ANY, any_of.replace("/", r"\/"))

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], others: str, between: str, end: str
    ) -> str:
        """Each required expression once, each optional one at most once, and `others` at will.

        A model that had to keep an order could not go back for an optional key. A bit of the rule's
        parameter records each, so the bits go to the last required ones and the first optional.
        """
        fixed, required = required[:-_STATE_BITS], required[-_STATE_BITS:]
        members = [*required, *optional]
        once, often = members[:_STATE_BITS], [*members[_STATE_BITS:], *filter(None, [others])]
        if not (once or often):
            return end
        member, after = self.reserve(), self.reserve()
        ways = [f"{x} {after}::set_bit({at}) %if bit_clear({at})" for at, x in enumerate(once)]
        self.define(member, "\n | ".join([*ways, *(f"{x} {after}::_" for x in often)]), "::_")
        has_more = "" if often else f" %if not(is_ones([0:{len(once)}]))"
        has_all = f" %if is_ones([0:{len(required)}])" if required else ""
        self.define(after, f"{between} {member}::_{has_more}\n | {end}{has_all}", "::_")
        start = " ".join([*(f"{x} {between}" for x in fixed), f"{member}::0x0"])
        return self.rule(start if required else f"{start} | {end}")

    def _line(self, name: str, expression: str) -> str:
        self._room -= len(expression)
        if self._room < 0:  # References can make a grammar far longer than its schemas.
            raise unenforceable(
                f"it is longer than {self._max_size} characters (--max-grammar-size)"
            )
        return f"{name}: {expression}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
