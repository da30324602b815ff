"""Writes every output file of a command.

An output replaces only a file of its own kind, and never an input or another output. This is
checked before the work starts. Afterwards every output is tried even if another fails, and a
failed or interrupted run is saved beside the existing file.
"""

import contextlib
import itertools
import logging
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

_STDOUT, _STDERR = 1, 2


class Kind(NamedTuple):
    name: str
    is_own: Callable[[Path], bool]  # Tells whether an existing file is of this kind.


class OutputFile(NamedTuple):
    path: Path
    kind: Kind


def starts_with(name: str, opening: str) -> Kind:
    """Returns the kind of a text file that is recognised by its opening."""

    def is_own(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(len(opening)) == opening

    return Kind(name, is_own)


def make_folders(outputs: Iterable[OutputFile]) -> None:
    """Use this only for paths that we choose. A folder that the user names must exist."""
    for path, _ in outputs:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {path.parent}: {error.strerror}") from error


def check(outputs: Iterable[OutputFile], inputs: Iterable[Path | str | None] = ()) -> None:
    """Refuses an output that would destroy something, or that cannot be written."""
    taken = {_identity(Path(x)): f"the input {x}" for x in inputs if x and os.path.exists(x)}
    for path, kind in outputs:
        try:
            if (identity := _identity(path)) in taken:
                raise SetupError(f"cannot write {path}: it is {taken[identity]}")
            if not is_stream(path):
                taken[identity] = f"also the output {path}, {kind.name}"
                _check_file(path, kind)
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from error


def save(contents: Mapping[OutputFile, Callable[[], bytes]], *, whole: bool = True) -> list[Path]:
    """Returns the path that each was saved in. Unless the run is `whole`, nothing is replaced."""
    saved, faults = [], []
    for (path, kind), content in contents.items():
        try:
            if is_stream(path):
                _send(path, content())
            # Another program may have made the file while we worked.
            elif is_vacant(path) or (whole and kind.is_own(path)):
                _replace(path, content())
            else:
                _replace(other := _beside(path, [x.path for x in contents]), content())
                log.warning("%s stays as it was, and this run is saved in %s", path, other)
                path = other
            saved.append(path)
        except OSError as error:
            faults.append(f"cannot write {path}: {error.strerror}")
    if faults:
        raise SetupError("; ".join(faults))
    return saved


def _identity(path: Path) -> object:
    """Returns a value that is equal for all names of one file, even if it does not exist yet."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return os.path.realpath(path)
    return found.st_dev, found.st_ino


def _check_file(path: Path, kind: Kind) -> None:
    if not (is_vacant(path) or (path.is_file() and kind.is_own(path))):
        raise SetupError(
            f"cannot write {path}: what is there is not {kind.name}; move it, or use another name"
        )
    if path.exists() and not os.access(path, os.W_OK):
        raise SetupError(f"cannot write {path}: it is read-only")
    # The output is written to a temporary file first, so the folder must be writable.
    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def is_vacant(path: Path) -> bool:
    """An empty file, such as one from mktemp, counts as vacant."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _descriptor(path: Path) -> int | None:
    """Returns stdout's or stderr's descriptor if the path names it, even after a redirection."""
    for number in (_STDOUT, _STDERR):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(number), path.stat()):
                return number
    return None


def is_stream(path: Path) -> bool:
    return bool(_descriptor(path)) or path.is_char_device() or path.is_fifo()


def _send(path: Path, content: bytes) -> None:
    number = _descriptor(path)
    with open(os.dup(number) if number else path, "wb") as stream:
        stream.write(content)


def _beside(path: Path, others: Collection[Path]) -> Path:
    """Returns the first free `.partial` name, so that an earlier partial run is kept."""
    stem, taken = path.stem.removesuffix(".partial"), {os.path.realpath(x) for x in others}
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{stem}.partial{ending}{path.suffix}") for ending in endings)
    return next(x for x in names if not os.path.lexists(x) and os.path.realpath(x) not in taken)


def _replace(path: Path, content: bytes) -> None:
    """Writes atomically, so a full disk leaves the old file intact. Symbolic links are followed."""
    real = path.resolve()
    unfinished = real.with_name(f".slipstream-bench-{secrets.token_hex(8)}")
    try:
        with unfinished.open("xb") as file:
            if real.exists():
                old = real.stat()
                with contextlib.suppress(PermissionError):  # Only root may change the owner.
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(real)
    finally:
        unfinished.unlink(missing_ok=True)
