"""Writes a converted checkpoint atomically."""

import errno
import functools
import logging
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints import converted
from slipstream_engine.checkpoints.destination import staging
from slipstream_engine.checkpoints.fetching import weight_locations
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.checkpoints.tensors import checksum, matrix_keys
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import Tensor

# Orbax saves a tree from memory, with copies, so a model goes in parts of about this size.
_PART_BYTES = 2**28
_METADATA_BYTES = 2**20  # This is ample for a part.


def write_converted(
    checkpoint: Checkpoint,
    options: EngineOptions,
    small_files: Mapping[str, bytes],
    out: str,
    *,
    overwrite: bool,
) -> int:
    """Returns the size of the written weights in bytes."""
    jax.config.update("jax_platforms", "cpu")  # Orbax starts JAX, which must not claim a chip.
    config, options = checkpoint.model_config(), checkpoint.resolve(options)
    if config.pooling:
        raise SetupError(
            f"{checkpoint.name} is an embedding model, and a converted checkpoint has no place for "
            "its pooling; serve it as it is, with --quantization"
        )
    tensors = read_checkpoint(checkpoint, config, options)
    recipes = {key: recipe_for(config, key, options.quantization) for key in matrix_keys(config)}
    sizes: list[int] = []
    checksums: dict[str, int] = {}
    try:
        with staging(out, _inputs(checkpoint), overwrite=overwrite) as folder:
            for arrays in _parts(tensors):
                _check_room(folder, size := sum(array.nbytes for array in arrays.values()))
                # Save on a thread, so that Ctrl-C waits for Orbax before the folder is deleted.
                part = folder / converted.part_folder(len(sizes))
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(_save, part, arrays).result()
                checksums |= {path: checksum(array) for path, array in arrays.items()}
                sizes.append(size)
            _check_room(folder, sum(map(len, small_files.values())))
            store = Store(str(folder))  # It syncs its writes before the old files are deleted.
            for name, content in small_files.items():
                store.write(name, content)
            manifest = converted.Manifest(
                converted.FORMAT_VERSION,
                quantization=options.quantization,
                recipes=recipes,
                parts=len(sizes),
                crc32=checksums,
                files={name: zlib.crc32(content) for name, content in small_files.items()},
            )
            text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
            store.write(converted.MANIFEST, text)
    except OSError as error:
        cause = first_line(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            other = "set TMPDIR, where it is staged" if in_bucket(out) else "choose another --out"
            cause = f"{error.strerror}; make room for the whole checkpoint, or {other}"
        raise SetupError(f"cannot write {out}: {cause}") from error
    return sum(sizes)


def _inputs(checkpoint: Checkpoint) -> list[str]:
    """All that the conversion reads. Files are listed too, because each may be a symlink."""
    files = [path for path, crc in checkpoint.identity.files.items() if crc is not None]
    return [*checkpoint.given, checkpoint.weights, *weight_locations(checkpoint), *files]


def _parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, NDArray[Any]]]:
    part: dict[str, NDArray[Any]] = {}
    for name, tensor in tensors:
        if sum(array.nbytes for array in part.values()) >= _PART_BYTES:
            yield part
            part = {}
        part |= converted.stored_arrays(name, tensor)
    yield part


def _save(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    import orbax.checkpoint as orbax  # Imported late, so that a refusal does not wait for it.

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # It logs the errors that it raises too.
    tree: dict[str, Any] = {}
    for path, array in arrays.items():
        *branches, leaf = path.split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = np.ascontiguousarray(array)
    # Weights hardly compress, and reading them would take several times as long.
    handler = orbax.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False)
    sys.unraisablehook = functools.partial(_unless_late_write, hook := sys.unraisablehook)
    try:
        with orbax.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, tree)
    except ValueError as error:  # From TensorStore, as for a full disk.
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(first_line(error)) from error
    sys.unraisablehook = hook  # After a failure ours stays, since writes may still be pending.
    # Orbax writes the local path in this marker, and only ever checks that it exists.
    (folder / "commit_success.txt").write_bytes(b"")


def _check_room(folder: Path, size: int) -> None:
    """When a write fails, Orbax leaves the others running, and they make deleted folders again."""
    if sys.platform == "linux":
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size + _METADATA_BYTES)


def _unless_late_write(hook: Callable[[Any], object], unraisable: Any) -> None:
    """Orbax closes its event loop at the first failure, and each pending write then prints this."""
    if str(unraisable.exc_value) != "Event loop is closed":
        hook(unraisable)
