"""Compiles a variant of the C++ kernels into the user's cache.

Compiling on first use keeps the wheel pure Python, and a TPU install free of compilers.
"""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import logging
import os
import shlex
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jax

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.cpu.compiler import run_compiler
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "src"
_FLAGS = "-std=c++17 -O3 -DNDEBUG -fPIC -pthread -fvisibility=hidden -ffp-contract=fast"
_DIGEST = "sha256"  # A file with this suffix lies beside each library.


@dataclass(frozen=True)
class Variant:
    needs: frozenset[str]  # Processor flags, as Linux names them.
    flags: str


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_FLAGS = "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
# The fastest comes first.
VARIANTS = {
    "avx512-vnni": Variant(
        _AVX512 | {"avx512_vnni"}, f"-DVARIANT_VNNI {_AVX512_FLAGS} -mavx512vnni"
    ),
    "avx512": Variant(_AVX512, f"-DVARIANT_AVX512 {_AVX512_FLAGS}"),
    # GCC's default tuning splits each unaligned 256-bit load in two.
    "avx2": Variant(_AVX2, "-DVARIANT_AVX2 -mavx2 -mfma -mtune=skylake"),
    "portable": Variant(frozenset(), ""),
    # The first variant's layout and arithmetic without AVX-512: slow, and only for checking it.
    # At -O3 it would take a minute to compile.
    "vnni-emulated": Variant(_AVX2, "-DVARIANT_VNNI -mavx2 -mfma -Wno-psabi -O1"),
}


def runnable_variants() -> list[str]:
    flags = host.processor_flags()
    return [name for name, variant in VARIANTS.items() if variant.needs <= flags]


def load_library(name: str) -> ctypes.CDLL:
    """The variant's shared library, compiled now unless the cache has it whole."""
    key = hashlib.sha256(" ".join([version("jaxlib"), _DIGEST, *_flags(name)]).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    stem, content = f"{name}-{key.hexdigest()[:16]}", b""
    try:
        path = host.cache_folder("kernels") / f"{stem}.so"
        if library := _load_if_whole(path):
            return library
        with (host.cache_folder("locks") / stem).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building the same.
            if library := _load_if_whole(path):
                return library
            if path.exists():
                log.warning("%s is damaged or does not load, so it is made again", path)
                path.unlink()  # A process that has it mapped would die if it were overwritten.
            content = compile_library(name)
            _store(path, content)
            return ctypes.CDLL(str(path))
    except OSError as error:
        log.warning("The CPU kernels will not be kept (%s). Set XDG_CACHE_HOME.", error)
    try:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            Path(file.name).write_bytes(content or compile_library(name))
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise SetupError(
            f"the CPU kernels cannot be loaded from a temporary file ({error}); "
            "set XDG_CACHE_HOME or TMPDIR to a folder with room, from which programs may run"
        ) from error


def compile_library(name: str) -> bytes:
    compiler = host.find_compiler()
    log.info("Compiling the %s CPU kernels, once", name)
    command = [*compiler, *_flags(name), "-isystem", jax.ffi.include_dir()]
    sources = sorted(map(str, _SOURCES.glob("*.cc")))
    succeeded, output = run_compiler(command, sources)
    if succeeded:
        return output
    messages = output.decode(errors="replace")
    if any(x in messages for x in (os.strerror(errno.ENOSPC), "No usable temporary directory")):
        raise SetupError("there is no room to compile the CPU kernels; make some, or set TMPDIR")
    details = messages.strip().partition("\n")[0]
    with contextlib.suppress(OSError):
        report = host.cache_folder("kernels") / f"{name}.log"
        report.write_text(f"{shlex.join(command + sources)}\n{messages}")
        details = f"see {report}"
    raise SetupError(
        f"{compiler[0]} could not compile the CPU kernels ({details}); "
        "set CXX to a recent g++ or clang++"
    )


def _flags(name: str) -> list[str]:
    return f"{_FLAGS} {VARIANTS[name].flags}".split()


def _store(path: Path, content: bytes) -> None:
    try:
        path.with_suffix(f".{_DIGEST}").write_text(hashlib.new(_DIGEST, content).hexdigest())
        path.write_bytes(content)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _load_if_whole(path: Path) -> ctypes.CDLL | None:
    """Loading a library that was cut short would kill the process, so its digest comes first."""
    with contextlib.suppress(OSError):
        digest = hashlib.new(_DIGEST, path.read_bytes()).hexdigest()
        if digest.encode() == path.with_suffix(f".{_DIGEST}").read_bytes():
            return ctypes.CDLL(str(path))
    return None
