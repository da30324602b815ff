"""The compiled programs as text, kept on disk because a model takes minutes to compile."""

import contextlib
import gzip
import hashlib
import json
import logging
import tempfile
import zlib
from pathlib import Path

import slipstream_engine
from slipstream_engine import host
from slipstream_engine.planning import compiler_process
from slipstream_engine.planning.compiler_process import Job

log = logging.getLogger(__name__)

Texts = dict[str, dict[int, str]]  # By kind of program, and then by bucket.

_PROGRAM = "slipstream_bench.pricing.compiling"
_ENGINE = Path(slipstream_engine.__file__).parent
# No TPU program is traced through these, and all that planning decides is in the limits.
_UNRELATED = ("planning", "checkpoints", "kernels/cpu", "host.py", "loader.py", "compile_cache.py")


def program_texts(job: Job) -> Texts:
    compiler_process.require_libtpu("a projection")
    path = host.cache_folder("programs") / f"{cache_key(job)}.json.gz"
    # A file that is missing or damaged is made again.
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
        stored = json.loads(gzip.decompress(path.read_bytes()))
        return {kind: {int(size): stored[kind][size] for size in stored[kind]} for kind in stored}
    texts: Texts = compiler_process.ask(_PROGRAM, job)
    try:
        _write_atomically(path, gzip.compress(json.dumps(texts).encode(), compresslevel=3))
    except OSError as error:
        log.warning("The compiled programs will not be kept (%s). Set XDG_CACHE_HOME.", error)
    return texts


def cache_key(job: Job) -> str:
    """Replicas run the same programs, so neither their number nor the host's size is in it."""
    options = job.options
    deciding = (
        job.config,
        (options.dtype, options.quantization, options.kv_cache_dtype),
        job.layout.memory.limits,
        job.layout.tensor_parallel_size,
        job.hardware.generation,
        compiler_process.compiler_name(),
    )
    digest = hashlib.sha256(repr(deciding).encode())
    for source in sorted(_ENGINE.rglob("*.py")):
        if not any(source.is_relative_to(_ENGINE / name) for name in _UNRELATED):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _write_atomically(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(data)
        draft.replace(path)
