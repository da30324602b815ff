"""Keeps local copies of the config and tokenizer files in a bucket."""

import atexit
import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path

from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import SMALL_FILES
from slipstream_engine.platform import host


def small_files(location: str, names: tuple[str, ...] = SMALL_FILES) -> Path:
    """Returns a local folder with these files. Copies from a bucket are cached by content hash."""
    if not in_bucket(location):
        return Path(location)
    store = Store(location)
    files = {name: content for name in names if (content := store.read(name)) is not None}
    key = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError, SetupError):
        return _filled(host.cache_folder("bucket") / key, files)
    try:  # The cache is full or read-only. The copies are needed until this process ends.
        folder = tempfile.mkdtemp(prefix="slipstream-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _filled(Path(folder), files)
    except (OSError, SetupError) as error:
        raise SetupError(
            f"cannot keep the files of {location} ({error}); set XDG_CACHE_HOME"
        ) from error


def _filled(folder: Path, files: dict[str, bytes]) -> Path:
    folder.mkdir(exist_ok=True)
    store = Store(str(folder))
    for name, content in files.items():
        if store.read(name) != content:
            store.write(name, content)  # The write is atomic.
    return folder
