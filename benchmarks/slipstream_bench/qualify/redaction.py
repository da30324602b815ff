"""Removes secrets, paths, addresses and names from text that libraries wrote."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from slipstream_bench.common.variables import is_secret
from slipstream_bench.results.records import R, StageResult

_SECRET, _PATH, _ADDRESS, _NAME = "(hidden)", "(path)", "(address)", "(name)"
_SHORTEST_SECRET = 6  # Otherwise a variable such as USE_TOKEN=1 would hide every 1.
# These names do not identify a machine's owner, and errors use them as ordinary words.
_COMMON_NAME = re.compile("root|user|local|localhost|vm|cpu|gpu|tpu|jax|slipstream", re.IGNORECASE)
_NAMING_VARIABLE = re.compile(
    r"(^|_)(HOST(NAMES?)?|(USER|LOG|TPU_|NODE_|POD_)NAME|USER|PROJECT(_ID)?|ADDR(S|ESS|ESSES)?"
    r"|PROXY|ENDPOINT)$",
    re.IGNORECASE,
)
_REST = r"""[^\s'"`,;:()<>\[\]{}]"""  # A character of a path.
_SOURCE_FILE = re.compile(r"[\w-]+\.(py|cc|h)$")
_URL = re.compile(r"""\b[a-z][a-z0-9+]{1,15}://[^\s'"<>]+""", re.IGNORECASE)
_DOMAINS = "com|net|org|io|co|ai|edu|gov|cloud|internal|local|lan|corp|home|svc|example"
_PATTERNS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\b(hf_[a-z0-9]{12,}|ya29\.[\w.-]+|eyJ[\w.-]{20,})", _SECRET),
        (r"\b(Bearer|Basic) +[\w.~+/=-]{8,}", rf"\1 {_SECRET}"),
        (r"(token|key|secret|password)=[^\s&'\"]+", rf"\1={_SECRET}"),
        (r"\b[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+", _ADDRESS),
        (r"(?<![\w.])[1-9]\d{0,2}(\.\d{1,3}){3}(?!\.?\d)", _ADDRESS),  # A version may begin with 0.
        (rf"\bprojects/{_REST}+", _NAME),  # It begins the name of anything in Google Cloud.
        (r"(?<![\w:])([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}\b", _ADDRESS),
        (r"(?<![\w:])([0-9a-f]{1,4}:){1,6}(:[0-9a-f]{1,4}){1,6}\b", _ADDRESS),
        (rf"(?<![\w.-])([\w-]+\.)+({_DOMAINS})(?![\w(-]|\.\w)", _ADDRESS),
        (r"""\b(host(name)?[=:] ?['"]?|hostname ')(?![\d.]+\b(?!-))[\w.-]+""", rf"\1{_ADDRESS}"),
    )
]
# The chips' device nodes are kept: they are the same everywhere, and permission errors name them.
_ANY_PATH = re.compile(rf"(?<![\w/)])(~|\.\.?)?/(?!dev/(vfio|accel))[\w.~-]{_REST}*")


def redacted(text: str) -> str:
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, _SECRET)
    text = _URL.sub(_ADDRESS, text)
    # Known folders go first, since the general pattern would stop at a space in their names.
    for folder in sorted(_folders(), key=len, reverse=True):
        text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?!\w){_REST}*", _without_folders, text)
    text = _ANY_PATH.sub(_without_folders, text)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    for name in sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", _NAME, text)
    return text


def redacted_result(result: R) -> R:
    """Redacts the free text. We write the other fields ourselves, and they hold nothing private."""
    warnings = {x: result.server[x] for x in ("fallbacks", "program_faults") if x in result.server}
    changes = {"doubts": _within(result.doubts), "server": result.server | _within(warnings)}
    if isinstance(result, StageResult):
        checks = (msgspec.structs.replace(x, detail=redacted(x.detail)) for x in result.checks)
        changes |= {"cause": redacted(result.cause), "checks": tuple(checks)}
    return msgspec.structs.replace(result, **changes)


def _within(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _within(inner) for key, inner in value.items()}
    return redacted(value) if isinstance(value, str) else list(map(_within, value))


def _without_folders(path: re.Match[str]) -> str:
    """Keeps the name of a source file, since a traceback is of little use without it."""
    source = _SOURCE_FILE.search(path[0])
    return f"{_PATH}/{source[0]}" if source else _PATH


def _secrets() -> Iterator[str]:
    for name, value in os.environ.items():
        if is_secret(name, value) and len(value.strip()) >= _SHORTEST_SECRET:
            yield value.strip()


def _folders() -> set[str]:
    known = [*os.environ.values(), *sys.path, *sys.argv, sys.prefix, tempfile.gettempdir()]
    with contextlib.suppress(OSError, RuntimeError):
        known += [str(Path.home()), os.getcwd()]
    return {x.rstrip("/") for x in known if re.match(r"/(?!dev\b)[^:]+$", x)}


def _names() -> set[str]:
    names = [socket.gethostname()]
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for variable, value in os.environ.items():
        if _NAMING_VARIABLE.search(variable) and " " not in value:
            names += re.split(r"[,:/@]", re.sub(r"\w+://", "", value))
    names += [name.partition(".")[0] for name in names]
    return {x for x in names if re.search(r"[^\W\d]", x) and not _COMMON_NAME.fullmatch(x)}
