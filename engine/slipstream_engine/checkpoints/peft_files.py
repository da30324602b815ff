"""Finds an adapter's two files, and reads no more of them than has been checked."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from slipstream_engine.checkpoints import hub
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import ADAPTER

WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_LFS_POINTER = b"version "
_MAX_CONFIG = 1 << 20
_MAX_HEADER = 16 << 20


_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]


class Entry(msgspec.Struct, frozen=True):
    """A tensor in a safetensors header."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]  # From the header's end.


def locate(source: str) -> str | None:
    """An absolute folder or a gs:// URL, or None for a name on the hub."""
    if in_bucket(source):
        return source.rstrip("/")
    path = os.path.abspath(os.path.expanduser(source))
    if source and os.path.isdir(path):
        # The files are read again later, when a link such as `latest` may lead elsewhere.
        return os.path.realpath(path)
    if source and os.path.exists(path):
        raise SetupError(f"it is a file; give the folder that holds {ADAPTER}")
    if not source or source.startswith(("/", ".", "~")):
        raise SetupError("there is no such folder")
    return None


def fetch_config(name: str) -> str:
    """Returns a folder in the hub's cache, which is named for its commit."""
    return str(hub.download(name, [ADAPTER], None, _has_weights, has_presets=False))


def fetch_weights(name: str, location: str, largest: int) -> None:
    """Only after a download can the header be checked, so the listed size is checked first."""
    if _has_weights(folder := Path(location)):
        return
    if (size := hub.listed_files(name, folder).get(WEIGHTS, 0)) > largest:
        raise SetupError(
            f"its {WEIGHTS} has {size:,} bytes, far more than factors within --max-lora-rank take"
        )
    hub.download(name, [WEIGHTS], folder.name, has_presets=False)


def _has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file()


class AdapterFolder:
    def __init__(self, location: str) -> None:
        self._location = location
        self._bucket = Store(location) if in_bucket(location) else None
        if not self._has(ADAPTER):
            raise SetupError(f"it has no {ADAPTER}")
        if self._part(ADAPTER, _MAX_CONFIG, _MAX_CONFIG + 1):
            raise SetupError(f"its {ADAPTER} is larger than {_MAX_CONFIG >> 20} MiB")
        self.config = (
            (self._bucket.read(ADAPTER) or b"")
            if self._bucket
            else self._read(ADAPTER, 0, _MAX_CONFIG)
        )

    def header(self) -> bytes:
        if not self._has(WEIGHTS):
            raise SetupError(
                f"it has no {WEIGHTS}, and a pickle such as {_PICKLE} is never read, since it can "
                "run code. If you trust one, load it with PEFT, and save_pretrained() converts it"
            )
        if (start := self._weights(0, 8)) == _LFS_POINTER:
            raise SetupError(f"its {WEIGHTS} is only a Git LFS pointer; run `git lfs pull`")
        size = int.from_bytes(start, "little")
        if not 0 < size <= _MAX_HEADER:
            raise SetupError(f"its {WEIGHTS} does not start with an adapter's safetensors header")
        return self._weights(8, 8 + size)

    def tensors(self, header: bytes, entries: Iterable[Entry]) -> dict[Entry, memoryview]:
        """Reads neighbours together, since each request to a bucket takes long."""
        runs: list[list[Entry]] = []
        for entry in sorted(entries, key=lambda entry: entry.data_offsets):
            if not runs or runs[-1][-1].data_offsets[1] != entry.data_offsets[0]:
                runs.append([])
            runs[-1].append(entry)
        found: dict[Entry, memoryview] = {}
        base = 8 + len(header)
        for run in runs:
            first, last = run[0].data_offsets[0], run[-1].data_offsets[1]
            content = memoryview(self._weights(base + first, base + last))
            found |= {
                x: content[x.data_offsets[0] - first : x.data_offsets[1] - first] for x in run
            }
        return found

    def _weights(self, start: int, stop: int) -> bytes:
        if not (content := self._part(WEIGHTS, start, stop)):
            raise SetupError(f"its {WEIGHTS} is cut short; copy it again")
        return content

    def _has(self, name: str) -> bool:
        if self._bucket:
            return self._bucket.read_part(name, 0, 0) is not None
        return os.path.isfile(os.path.join(self._location, name))  # A pipe would block its reader.

    def _part(self, name: str, start: int, stop: int) -> bytes | None:
        """Gives None if the file ends before `stop`."""
        if self._bucket:
            return self._bucket.read_part(name, start, stop)
        content = self._read(name, start, stop)
        return content if len(content) == stop - start else None

    def _read(self, name: str, start: int, stop: int) -> bytes:
        try:
            with open(os.path.join(self._location, name), "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise SetupError(f"cannot read its {name}: {error.strerror}") from error


def parse_header(header: bytes) -> dict[str, Entry]:
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        return {name: msgspec.json.decode(entry, type=Entry) for name, entry in entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SetupError(f"its {WEIGHTS} has a broken header: {first_line(error)}") from error
