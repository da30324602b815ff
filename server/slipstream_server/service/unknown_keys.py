"""Handles the keys of a request that the server has no field for.

A key that would change the output is refused by name, because ignoring it would give the client
something that it did not ask for. Any other key is ignored, and logged once.
"""

import functools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

_EMPTY: tuple[Any, ...] = ("", [], {})
_SHORTEST_TYPO = 4  # One letter's difference from a shorter name says nothing.
# These are one letter from a key of ours, and are words that clients send for their own ends.
_NO_TYPOS = frozenset(
    ("context", "feed", "mode", "models", "need", "next", "note", "speed", "step", "test", "used")
)
_LOGGABLE = re.compile(r"[A-Za-z_][\w.-]{0,39}", re.ASCII)  # Others may be a user's text.
_MOST_LOGGED = 256
_logged: set[str] = set()


class UnsupportedKey(NamedTuple):
    """A key of another API, or of another route."""

    neutral: tuple[Any, ...] = (False, *_EMPTY)  # The values that ask for nothing. 0 is false.
    advice: str = ""
    equivalent: str = ""  # Our key for the same thing. A request may give both, with one value.


def use_instead(key: str, *neutral: Any) -> UnsupportedKey:
    return UnsupportedKey((*neutral, *_EMPTY), f"use {key}", key)


class UnsupportedKeyError(ValueError):
    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"is not supported: {advice}" if advice else "is not supported")
        self.key = key


def check_keys(
    data: Mapping[Any, Any],
    known: frozenset[str],
    unsupported: Mapping[str, UnsupportedKey],
    *,
    closed: bool = False,
) -> None:
    """`data` has no nulls. In a `closed` object, such as response_format, no key can be ignored."""
    for given, value in data.items():
        if given in known:
            continue
        key = str(given)
        # The same key in camel case, or with hyphens.
        snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key[:64]).lower()
        if (entry := unsupported.get(snake)) is None and (meant := near_miss(snake, known)):
            entry = UnsupportedKey(_EMPTY, f"did you mean {meant}?", meant)
        if entry is None and closed:
            entry = UnsupportedKey((), f"the keys here are {', '.join(sorted(known))}")
        if entry is None:
            note_ignored("the key", key)
        elif value not in entry.neutral and value != data.get(entry.equivalent):
            # This route may lack our own key too.
            is_useful = entry.equivalent in known or not entry.equivalent
            raise UnsupportedKeyError(key, entry.advice if is_useful else "")


def note_ignored(kind: str, name: str) -> None:
    what = f"{kind} {name}" if _LOGGABLE.fullmatch(name) else f"{kind} with an unusual name"
    if what not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(what)
        log.warning("Ignoring %s, in this request and any later one", what)


def near_miss(key: str, known: frozenset[str]) -> str | None:
    """One of `known` that differs only by underscores, or by one letter added, lost or changed."""
    if key in _NO_TYPOS:
        return None
    forms, letters = _forms(known), key.replace("_", "")
    variants = _without_one(letters) if len(letters) < 32 else ()
    return next((forms[x] for x in (letters, *variants) if x in forms), None)


@functools.cache
def _forms(known: frozenset[str]) -> dict[str, str]:
    whole = {name.replace("_", "").lower(): name for name in sorted(known)}
    return {x: name for letters, name in whole.items() for x in _without_one(letters)} | whole


def _without_one(letters: str) -> Collection[str]:
    places = range(len(letters) if len(letters) >= _SHORTEST_TYPO else 0)
    return [letters[:at] + letters[at + 1 :] for at in places]
