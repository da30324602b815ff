"""Compiles a variant of the C++ kernels into the user's cache.

Compiling on first use keeps the wheel pure Python, and a TPU install free of compilers.
"""

import fcntl
import hashlib
import logging
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jax

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "src"
_FLAGS = "-std=c++17 -O3 -DNDEBUG -shared -fPIC -pthread -fvisibility=hidden -ffp-contract=fast"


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


def build(name: str) -> Path:
    """The path of the variant's shared library, compiled now unless the cache has it."""
    flags = f"{_FLAGS} {VARIANTS[name].flags}".split()
    key = hashlib.sha256(" ".join([version("jaxlib"), *flags]).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    try:
        library = host.cache_folder("kernels") / f"{name}-{key.hexdigest()[:16]}.so"
        if not library.exists():
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building the same.
                if not library.exists():
                    _compile(name, flags, library)
    except OSError as error:
        raise SetupError(
            f"the CPU kernels cannot be stored ({error}); set XDG_CACHE_HOME to a writable folder"
        ) from error
    return library


def _compile(name: str, flags: list[str], library: Path) -> None:
    compiler = host.find_compiler()
    log.info("Compiling the %s CPU kernels, once", name)
    # Build in a temporary folder and rename, so that no process loads a partial file.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        inputs = ["-isystem", jax.ffi.include_dir(), str(_SOURCES / "bindings.cc")]
        run = subprocess.run(
            [*compiler, *flags, *inputs, "-o", str(built)], capture_output=True, text=True
        )
        if run.returncode != 0:
            report = library.with_suffix(".log")
            report.write_text(f"{shlex.join(run.args)}\n{run.stdout}{run.stderr}")
            raise SetupError(
                f"{compiler[0]} could not compile the CPU kernels (see {report}); "
                "set CXX to a recent g++ or clang++"
            )
        built.replace(library)
