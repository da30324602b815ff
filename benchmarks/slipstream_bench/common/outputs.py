"""Every file that a command writes goes through here.

An output replaces only a file of its own kind, and never an input or another output. That is
checked before the work. Afterwards each output is tried whatever became of the others, and work
that did not end well goes beside what is there.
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
    is_own: Callable[[Path], bool]  # Whether a file that is there is of this kind.


class Output(NamedTuple):
    path: Path
    kind: Kind


def starts_with(name: str, opening: str) -> Kind:
    """The kind of a text that always begins alike."""

    def is_own(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(len(opening)) == opening

    return Kind(name, is_own)


def make_folders(outputs: Iterable[Output]) -> None:
    """For outputs whose place is our choice. A folder that a user names must exist."""
    for path, _ in outputs:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {path.parent}: {error.strerror}") from error


def check(outputs: Iterable[Output], inputs: Iterable[Path | str | None] = ()) -> None:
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


def save(contents: Mapping[Output, Callable[[], bytes]], *, whole: bool = True) -> list[Path]:
    """Gives where each went. Unless the work is `whole`, it replaces nothing."""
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
    """Equal for all the names of one file, whether it exists yet or not."""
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
    # A new file takes the old one's place, so the folder must allow one.
    tempfile.TemporaryFile(dir=path.resolve().parent).close()


def is_vacant(path: Path) -> bool:
    """An empty file, such as mktemp makes, holds nothing to lose."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _descriptor(path: Path) -> int | None:
    """Of our own output, if the path names that. The shell may have sent it to a file."""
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
    """The first name that is free, since an earlier partial run may be worth more than this."""
    stem, taken = path.stem.removesuffix(".partial"), {os.path.realpath(x) for x in others}
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{stem}.partial{ending}{path.suffix}") for ending in endings)
    return next(x for x in names if not os.path.lexists(x) and os.path.realpath(x) not in taken)


def _replace(path: Path, content: bytes) -> None:
    """A full disk leaves the old file as it was. A link stays a link."""
    real = path.resolve()
    unfinished = real.with_name(f".slipstream-bench-{secrets.token_hex(8)}")
    try:
        with unfinished.open("xb") as file:
            if real.exists():
                old = real.stat()
                with contextlib.suppress(PermissionError):  # Only root may give a file away.
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(real)
    finally:
        unfinished.unlink(missing_ok=True)
