"""JAX's persistent cache of compiled programs, which the replicas of a machine share.

If its folder is full or read-only, the server warns, and compiles at each start.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache
from jaxlib import xla_client

from slipstream_engine.errors import first_line
from slipstream_engine.platform import host
from slipstream_engine.platform.progress import waiting_for

log = logging.getLogger(__name__)

# JAX writes an entry in place and never replaces one, so an entry that a full disk or a kill cut
# short would stay for good. It has no public hook for this, so we wrap these two functions.
_jax_read: Any = compilation_cache.get_executable_and_time
_jax_write: Any = compilation_cache.put_executable_and_time
_last = threading.local()  # Its `keys` has the one executable that the thread last read or wrote.


def configure(*, enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    if enabled and jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            jax.config.update("jax_compilation_cache_dir", str(host.cache_folder("xla")))
        except OSError as error:
            warn_not_kept(error)
    compilation_cache.get_executable_and_time = _read
    compilation_cache.put_executable_and_time = _write
    # Our programs are many and quick, and JAX's default keeps only the slow ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A Pallas kernel would carry its source's path into the key, and each deploy has a new folder.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def key_of(executable: Any) -> str:
    """The key of the executable that this thread has just compiled."""
    key: str = _last.keys[id(executable)]
    return key


def executable_at(key: str, devices: Sequence[Any]) -> Any:
    executable, _ = _read(key, None, devices[0].client, xla_client.DeviceList(tuple(devices)))
    if executable is None:
        raise LookupError(f"the compile cache has no {key}")
    return executable


def _read(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
    try:
        executable, seconds = _jax_read(cache_key, *arguments, **keywords)
    except Exception as error:  # The decompressor and XLA each have their own errors.
        log.debug("Cannot read %s: %s", cache_key, first_line(error))
        _delete(cache_key)
        warn_of_damage()
        return None, None
    _last.keys = {id(executable): cache_key}
    return executable, seconds


def _write(
    cache_key: str, module_name: str, executable: Any, *arguments: Any, **keywords: Any
) -> None:
    _last.keys = {id(executable): cache_key}
    try:
        _jax_write(cache_key, module_name, executable, *arguments, **keywords)
    except OSError as error:
        _delete(cache_key)
        warn_not_kept(error)


def _delete(cache_key: str) -> None:
    with contextlib.suppress(OSError):
        Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()


def warn_not_kept(error: OSError) -> None:
    cause = error.strerror or error
    _warn_once(f"Compiled programs will not be kept ({cause}). Set XDG_CACHE_HOME.")


def warn_of_damage() -> None:
    _warn_once("A program in the compile cache cannot be read, so it is compiled again.")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextlib.contextmanager
def compile_lock(programs: str) -> Iterator[None]:
    """Lets one process compile these programs, while others that need them wait.

    The others then load them from the cache. Without the lock, each would compile them all, and
    could read a half-written entry. The hosts of one replica must start together, so they skip it.
    """
    settings = jax.config.values
    is_kept = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    with contextlib.ExitStack() as stack:
        if is_kept and not jax.distributed.is_initialized():
            with contextlib.suppress(OSError):  # Without the lock, start-up is only slower.
                name = hashlib.sha256(programs.encode()).hexdigest()[:16]
                lock = stack.enter_context((host.cache_folder("locks") / name).open("w+"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    with waiting_for("another process to compile"):
                        log.info("Waiting for the programs that another process is compiling")
                        fcntl.flock(lock, fcntl.LOCK_SH)
        yield
