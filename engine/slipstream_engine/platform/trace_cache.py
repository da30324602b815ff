"""Remembers what tracing a program gave, so that a warm start finds its executable without that.

The key of JAX's compile cache is the lowered program, and making those keys would be most of a warm
start. An entry here holds that key and the program's signature. Its own key is all that the lowered
program follows from: the engine's source, the libraries, their settings and the caller's
description. That cannot show code that was patched in memory, so the cache is off until a process
that runs the engine as it is on disk calls `enable`.
"""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import ml_dtypes
import numpy as np
import psutil
from jax.stages import Compiled

from slipstream_engine.errors import first_line
from slipstream_engine.platform import compile_cache, host

log = logging.getLogger(__name__)

_ENGINE = Path(__file__).parents[1]
_HEADER_BYTES = 2 * hashlib.sha256().digest_size

_code: bytes | None = None  # The digest of the source and the libraries, once the cache is on.


def enable() -> None:
    global _code
    versions = [sys.version, *(x.__version__ for x in (jax, jaxlib, ml_dtypes, np))]
    code = hashlib.sha256(repr(versions).encode())
    with contextlib.suppress(OSError):  # The files are being replaced.
        for path in _sources():
            code.update(f"{path.relative_to(_ENGINE)}\0".encode() + _digest(path.read_bytes()))
        _code = code.digest() if _runs_what_is_on_disk() else None


def serves(devices: Sequence[Any]) -> bool:
    """Only a CPU's programs have been tested, and the hosts of a slice must keep in step."""
    is_on = _code is not None and jax.config.values["jax_enable_compilation_cache"]
    return is_on and devices[0].platform == "cpu" and not jax.distributed.is_initialized()


def load_or_compile(
    description: str, devices: Sequence[Any], compile_it: Callable[[], Compiled]
) -> Compiled:
    """`description` must spell out every value that the program is traced from."""
    if _code is None or not serves(devices):
        return compile_it()
    settings = (sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"))
    # The name leaves out the code, so an edit or an upgrade replaces an entry and adds none.
    name = _digest(repr((description, devices, settings, _ENGINE)).encode())
    key = _digest(name + _code)
    with contextlib.ExitStack() as stack:
        try:
            path = host.cache_folder("traces") / name.hex()
            if path.exists() and (found := _load(path.read_bytes(), key, devices)):
                return found
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)  # Another replica may be compiling the same.
            content = path.read_bytes()
        except OSError as error:
            compile_cache.warn_not_kept(error)
            return compile_it()
        if found := _load(content, key, devices):
            return found
        if content.startswith(key) and not _is_whole(content, key):
            compile_cache.warn_of_damage()
        compiled = compile_it()
        if _runs_what_is_on_disk():  # Tracing may have imported more.
            _store(path, key, compiled)
        return compiled


def _is_whole(content: bytes, key: bytes) -> bool:
    """An entry is its key, the digest of its body, and the body."""
    return content[:_HEADER_BYTES] == key + _digest(content[_HEADER_BYTES:])


def _load(content: bytes, key: bytes, devices: Sequence[Any]) -> Compiled | None:
    if not _is_whole(content, key):
        return None
    try:
        body = content[_HEADER_BYTES:]
        unloaded, arguments, in_tree, out_tree = _Unpickler(io.BytesIO(body), devices).load()
        return Compiled(unloaded.load(), [], in_tree.unflatten(arguments), out_tree)
    except Exception as error:  # JAX's cache may have lost the executable.
        log.debug("A program must be traced again: %s", first_line(error))
        return None


def _store(path: Path, key: bytes, compiled: Any) -> None:
    """Takes a program apart as `jax.experimental.serialize_executable` does. That module will not
    do, because a CPU executable that came from JAX's cache is serialized without its code."""
    try:
        unloaded = compiled._executable._unloaded_executable
        parts = (unloaded, *jax.tree.flatten(compiled.args_info), compiled.out_tree)
        _Pickler(body := io.BytesIO(), unloaded.xla_executable).dump(parts)
        path.write_bytes(key + _digest(body.getvalue()) + body.getvalue())
    except Exception as error:  # A later JAX may have moved these private names.
        with contextlib.suppress(OSError):
            path.unlink()
        if isinstance(error, OSError):
            compile_cache.warn_not_kept(error)
        log.debug("A program's trace cannot be kept: %s", first_line(error))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, executable: Any) -> None:
        super().__init__(file)
        self._executable = executable

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        if value is self._executable:
            return "executable", compile_cache.key_of(value)
        if value is self._executable.client:
            return "client", None
        return ("device", value.id) if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, devices: Sequence[Any]) -> None:
        super().__init__(file)
        self._devices = devices

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, which = reference
        if kind == "executable":
            return compile_cache.executable_at(which, self._devices)
        if kind == "client":
            return self._devices[0].client
        return {device.id: device for device in self._devices}[which]


def _runs_what_is_on_disk() -> bool:
    """Whether no source, and no link that leads to it, has changed since this process began."""
    began = psutil.Process().create_time()
    try:
        links = [folder for folder in (_ENGINE, *_ENGINE.parents) if folder.is_symlink()]
        return all(path.lstat().st_ctime < began for path in (*links, *_sources()))
    except OSError:
        return False


def _sources() -> list[Path]:
    return sorted(path for path in _ENGINE.rglob("*") if path.suffix in (".py", ".cc", ".h"))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
