"""Detects a change to a model's files while a server runs, so that a restart loads the same model.

The small files are checksummed when the model is found. The weights are too large to read twice,
so they are checksummed as they are loaded, and the supervisor passes the first load's checksums
to every later one. Only content counts, so a file may be touched or replaced by a copy.
"""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slipstream_engine.checkpoints.store import ORBAX_FILES, Store, in_bucket
from slipstream_engine.errors import SetupError

_ADVICE = "A server keeps the model that it began with: put that back, or start the server again"


@dataclass
class ModelIdentity:
    # The CRC-32 of each small file, by path. None means that the file must stay absent.
    files: dict[str, int | None] = field(default_factory=dict)
    # A checksum of the arrays in each safetensors file or Orbax folder. Empty until a load ends.
    weights: dict[str, int] = field(default_factory=dict)

    def add(self, paths: Iterable[str | Path]) -> None:
        """Records the checksums of these files. Call this before reading them."""
        for path in map(str, paths):
            if path not in self.files:
                self.files[path] = _checksum(path)

    def check(self) -> None:
        for path, first in self.files.items():
            if (now := _checksum(path)) != first:
                how = "appeared" if first is None else "vanished" if now is None else "changed"
                raise SetupError(f"{path} has {how} since the model was first read. {_ADVICE}")

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Checks the small files before and after a block that reads them."""
        self.check()
        try:
            yield
        except SetupError:
            self.check()  # A changed file is the likelier cause, so report that instead.
            raise
        self.check()

    def confirm_weights(self, checksums: Mapping[str, int]) -> None:
        """The first checksums are kept, and all later ones must equal them."""
        self.weights = self.weights or dict(checksums)
        if path := _first_difference(self.weights, checksums):
            raise SetupError(
                f"the weights in {path} have changed since the model was first read. {_ADVICE}"
            )

    @contextlib.contextmanager
    def loading(self, weight_files: Iterable[str]) -> Iterator[None]:
        """Guards a block that reads the weights from these files and folders.

        The first load has no checksums to compare with, and could mix two versions of a model. So
        it fails if anything writes to the files meanwhile.
        """
        watched = [] if self.weights else list(weight_files)
        with self.unchanged():
            before = _versions(watched)
            yield
            if path := _first_difference(before, _versions(watched)):
                raise SetupError(
                    f"{path} changed while the model was being read; try again when it is whole"
                )


def _checksum(path: str) -> int | None:
    if in_bucket(path):
        folder, _, name = path.rpartition("/")
        content = Store(folder).read(name)
        return None if content is None else zlib.crc32(content)
    try:
        return zlib.crc32(Path(path).read_bytes()) if os.path.isfile(path) else None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def _versions(locations: Iterable[str]) -> dict[str, object]:
    """For each file at or below these locations, a value that any write to it changes."""
    found: dict[str, object] = {}
    for location in locations:
        if in_bucket(location):
            found |= {f"{location}/{x}": at for x, at in Store(location).generations().items()}
            continue
        # The other files at the top of an Orbax folder are the user's, and may be a growing log.
        top = Path(location)
        for path in (top, *(top / name for name in ORBAX_FILES), *top.glob("*/**/*")):
            with contextlib.suppress(OSError):  # The checkpoint's reader reports missing files.
                if path.is_file():
                    # A copy can preserve mtime, but not ctime.
                    stat = path.stat()
                    found[str(path)] = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return found


def _first_difference(one: Mapping[str, object], other: Mapping[str, object]) -> str | None:
    return min((key for key in {*one, *other} if one.get(key) != other.get(key)), default=None)
