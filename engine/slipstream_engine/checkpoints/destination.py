"""Checks what a conversion may overwrite, and replaces it atomically."""

import contextlib
import glob
import logging
import os
import re
import secrets
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from slipstream_engine.checkpoints.converted import MANIFEST, PREVIOUS, Manifest, read_manifest
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import SMALL_FILES

log = logging.getLogger(__name__)

_UPLOADING = "slipstream.uploading.json"  # The manifest of an upload that has not finished.
_PROBE = "slipstream.probe"
_MANIFESTS = (MANIFEST, _UPLOADING, f"{PREVIOUS}/{MANIFEST}")
_FROM_ORBAX = re.compile(
    r"weights/(\d{5})/(_METADATA|_CHECKPOINT_METADATA|_sharding|commit_success\.txt"
    r"|array_metadatas/process_\d+|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32}))"
)


@contextlib.contextmanager
def staging(out: str, inputs: Iterable[str], *, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to write in, which becomes `out` if the block succeeds.

    Every problem with `out` is reported before the block starts.
    """
    if "://" in out and not in_bucket(out):
        raise SetupError(f"--out must be a folder or a gs:// path, and {out} is neither")
    for location in inputs:
        if _is_within(location, out) or _is_within(out, location):
            raise SetupError(
                f"--out {out} overlaps {location}, which the conversion reads; "
                "choose an --out apart from it"
            )
    with (_into_bucket if in_bucket(out) else _into_folder)(out, overwrite) as folder:
        yield folder
        target = out if in_bucket(out) else os.path.realpath(Path(out).expanduser())
        _back_up_small_files(target, folder)


def _back_up_small_files(out: str, new: Path) -> None:
    """Backs up the small files of a manifest that has no checksums to show if they were edited."""
    old, manifest = Store(out), read_manifest(Store(out))
    if manifest is None or manifest.files is not None:
        return
    found = {name: old.read(name) for name in SMALL_FILES}
    differing = {x: y for x, y in found.items() if y not in (None, Store(str(new)).read(x))}
    if differing:
        kept = Store(f"{out.rstrip('/')}.replaced-{secrets.token_hex(4)}")
        for name, content in differing.items():
            kept.write(name, content or b"")
        log.warning("%s keeps the earlier %s", kept.location, ", ".join(differing))


def _is_within(inner: str, outer: str) -> bool:
    """Whether `inner` is `outer` or lies inside it, however the two paths are spelt."""
    if in_bucket(inner) or in_bucket(outer):
        inner, outer = (unquote(x).rstrip("/") + "/" for x in (inner, outer))
        return inner.startswith(outer)
    inner, outer = (os.path.realpath(os.path.expanduser(x)) for x in (inner, outer))
    # Comparing the strings would miss bind mounts and case-insensitive file systems.
    ancestors = (x for x in (Path(inner), *Path(inner).parents) if os.path.exists(x))
    return os.path.exists(outer) and any(x.samefile(outer) for x in ancestors)


def _check_replaceable(out: str, store: Store, names: Sequence[str], overwrite: bool) -> None:
    """Refuses to overwrite anything but an earlier conversion, in case --out is mistyped."""
    if not (names := [name for name in names if name != _PROBE]):
        return
    manifests: list[Manifest] = []
    for name in set(_MANIFESTS).intersection(names):
        with contextlib.suppress(SetupError):  # Another program, or a later version, wrote it.
            manifests += filter(None, [read_manifest(store, name)])
    if not manifests:
        raise SetupError(
            f"{out} is not empty, and is no converted checkpoint; choose another --out"
        )
    for name in names:
        if name not in _MANIFESTS and not any(_wrote(x, store, name) for x in manifests):
            raise SetupError(
                f"{out} holds {name}, which is no part of a converted checkpoint as `convert` "
                "wrote it; move it, or choose another --out"
            )
    if not overwrite:
        raise SetupError(f"{out} already holds a checkpoint; pass --overwrite to replace it")


def _wrote(manifest: Manifest, store: Store, path: str) -> bool:
    name = path.removeprefix(f"{PREVIOUS}/")
    if part := _FROM_ORBAX.fullmatch(name):
        return int(part[1]) < manifest.parts
    if manifest.files is None:
        return name in SMALL_FILES
    return name in manifest.files and zlib.crc32(store.read(path) or b"") == manifest.files[name]


@contextlib.contextmanager
def _into_folder(out: str, overwrite: bool) -> Iterator[Path]:
    """Yields a folder beside `out`, and renames it to `out` at the end."""
    target = Path(out).expanduser().resolve()

    def check() -> None:
        if target.exists():
            _check_replaceable(out, Store(str(target)), sorted(_names_in(target)), overwrite)

    check()
    if os.path.ismount(target) or target == Path.cwd():
        kind = "a mount point" if os.path.ismount(target) else "the working folder"
        raise SetupError(f"{out} is {kind}, so it cannot be put in place; give a folder in it")
    if target.exists() and not os.access(target, os.W_OK):
        raise SetupError(f"{out} is read-only, so it cannot be replaced")
    prefix = f".{target.name}.partial-"
    for left in target.parent.glob(f"{glob.escape(prefix)}*"):
        log.warning(
            "%s is from a conversion that is running or was killed. If killed, delete it.", left
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        check()  # The folder may have changed during the conversion.
        try:
            if target.exists():
                _copy_modes(target, new)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def _names_in(folder: Path, above: str = "") -> Iterator[str]:
    """Lists files recursively. Links and empty folders get names that no conversion has."""
    for path in folder.iterdir():
        name = above + path.name
        if path.is_symlink():
            yield f"the link {name}"
        elif not path.is_dir():
            yield name
        elif inside := list(_names_in(path, f"{name}/")):
            yield from inside
        elif name.partition("/")[0] not in ("weights", PREVIOUS):
            yield f"{name}/"


def _copy_modes(old: Path, new: Path) -> None:
    """Copies permissions. A new file, such as Orbax's randomly named data, takes the manifest's."""
    for path in (*new.rglob("*"), new):
        for like in (old / path.relative_to(new), old if path.is_dir() else old / MANIFEST):
            if like.exists():
                path.chmod(stat.S_IMODE(like.stat().st_mode))
                break


@contextlib.contextmanager
def _into_bucket(out: str, overwrite: bool) -> Iterator[Path]:
    """Yields a local folder, which is uploaded at the end.

    A bucket cannot rename a folder. So the old conversion is first copied to `PREVIOUS`, which is
    read for as long as `out` has no manifest, and the new manifest comes last.
    """
    store = Store(out)
    store.read(MANIFEST)  # Fail early if access is denied.
    _check_replaceable(out, store, store.names(), overwrite)
    store.write(_PROBE, b"")  # Fail early if the bucket is missing or read-only.
    store.delete(_PROBE)

    def delete(*, previous: bool) -> None:
        for name in _manifests_last(store.names()):
            if name.startswith(f"{PREVIOUS}/") == previous:
                store.delete(name)

    with tempfile.TemporaryDirectory(prefix="slipstream-") as work:
        yield Path(work)
        _check_replaceable(out, store, names := store.names(), overwrite)
        if MANIFEST in names:
            delete(previous=True)
            for name in _manifests_last(set(store.names()) - {_UPLOADING}):
                store.write(f"{PREVIOUS}/{name}", store.read(name) or b"")
            store.delete(MANIFEST)
        delete(previous=False)
        store.write(_UPLOADING, Path(work, MANIFEST).read_bytes())
        for name in _manifests_last(_names_in(Path(work))):
            store.write(name, Path(work, name).read_bytes())
        store.delete(_UPLOADING)
        delete(previous=True)


def _manifests_last(names: Iterable[str]) -> list[str]:
    """Manifests go last, because they mark a copy as complete and identify leftover files."""
    return sorted(names, key=lambda name: (name in _MANIFESTS, name))
