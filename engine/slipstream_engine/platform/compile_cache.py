"""JAX's persistent cache of compiled programs, which the replicas of a machine share."""

import contextlib
import fcntl
import hashlib
import logging
from collections.abc import Iterator

import jax

from slipstream_engine.platform import host
from slipstream_engine.platform.progress import waiting_for

log = logging.getLogger(__name__)


def configure(*, enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    if enabled and jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            jax.config.update("jax_compilation_cache_dir", str(host.cache_folder("xla")))
        except OSError as error:
            log.warning("Compiled programs will not be kept (%s). Set XDG_CACHE_HOME.", error)
    # Our programs are many and quick, and JAX's default keeps only the slow ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A Pallas kernel would carry its source's path into the key, and each deploy has a new folder.
    jax.config.update("jax_traceback_in_locations_limit", 0)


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
