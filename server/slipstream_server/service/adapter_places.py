"""Keeps a load at run time to the places in --allowed-lora-paths."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from slipstream_engine.checkpoints.store import in_bucket
from slipstream_engine.models.folder import ADAPTER
from slipstream_server.config.lora_flags import HUB
from slipstream_server.errors import InvalidRequest

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
# A bucket's URL is decoded before it is read, so these could spell another place.
_URL_SYNTAX = re.compile(r"[%?#|\\]|/\.\.?(/|$)")


def allowed_folders(places: Sequence[str]) -> list[Path]:
    return [_resolved(os.path.expanduser(x)) for x in places if not x.startswith(("gs://", HUB))]


def allowed_source(given: str, places: Sequence[str]) -> str:
    """Returns what to read in place of `given`. It touches the disk, so it needs a thread."""
    if in_bucket(given):
        prefixes = tuple(f"{x.rstrip('/')}/" for x in places if in_bucket(x))
        if _URL_SYNTAX.search(given) or not f"{given}/".startswith(prefixes):
            raise _not_allowed()
        return given
    owners = {x.removeprefix(HUB).rstrip("/").lower() for x in places if x.startswith(HUB)}
    on_hub = _HUB_NAME.fullmatch(name := given.removeprefix(HUB))
    # A folder of that name would be read instead, so it is judged as a folder.
    if on_hub and on_hub[1].lower() in owners and not os.path.lexists(name):
        return name
    folder, roots = _resolved(given), allowed_folders(places)
    if given.startswith(HUB) or not any(map(folder.is_relative_to, roots)):
        raise _not_allowed()
    for file in folder.glob("adapter_*") if os.path.isdir(folder) else ():
        if not any(map(_resolved(str(file)).is_relative_to, roots)):
            raise _not_allowed(f"{file.name} in lora_path is a link to what")
    if not os.path.isfile(folder / ADAPTER):
        raise InvalidRequest(
            f"there is no {ADAPTER} in {given}", param="lora_path", code="adapter_not_found"
        )
    return str(folder)


def _resolved(path: str) -> Path:
    """`..` goes first, by its text, or a detour could show whether some other path is a link."""
    return Path(os.path.realpath(os.path.abspath(path)))


def _not_allowed(subject: str = "lora_path") -> InvalidRequest:
    """It is the same whether or not anything is there."""
    return InvalidRequest(
        f"{subject} is outside the places that --allowed-lora-paths lists",
        param="lora_path",
        code="path_not_allowed",
    )
