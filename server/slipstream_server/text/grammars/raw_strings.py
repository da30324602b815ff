"""A string's schema as a terminal, for a syntax that writes strings with no escapes."""

import re
from collections.abc import Callable

from slipstream_server.text.grammars.lark import choice_expression, regex_expression
from slipstream_server.text.grammars.rules import ANY
from slipstream_server.text.grammars.schema_faults import Schema

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_IN_A_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    some = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})"
    return some + "?" * (not least) if most else ""


# Each matches only valid values, though not the rarest ways to write one.
_FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "time": _TIME,
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_A_URI}(#{_IN_A_URI})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_CLASS_OR_ESCAPE = re.compile(r"\[(\\.|[^\]\\])*\]|\\[^AZz]", re.DOTALL)


def raw_string(branch: Schema, lose: Callable[[str], None]) -> str:
    """`lose` hears of a keyword that it leaves out."""
    least, most = int(branch.get("minLength", 0)), branch.get("maxLength")
    parts = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
    if "enum" in branch:
        parts.append(choice_expression(branch["enum"]))
    if "pattern" in branch:
        # A pattern may match anywhere, except at an end that it has an anchor for.
        bare = _CLASS_OR_ESCAPE.sub("", pattern := branch["pattern"])
        before, after = ("" if re.search(x, bare) else ANY for x in (r"\^|\\A", r"\$|\\[Zz]"))
        parts.append(regex_expression(f"{before}(?:{pattern}){after}"))
    if (name := branch.get("format")) in _FORMATS:
        parts.append(regex_expression(_FORMATS[name]))
    elif name:
        lose("format")
    return " & ".join(parts)
