"""Writes a converted checkpoint, whole or not at all."""

import contextlib
import glob
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints import converted
from slipstream_engine.checkpoints.folder import BESIDE_TOKENIZER, CONFIG_FILES, TOKENIZERS
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import Tensor

log = logging.getLogger(__name__)

# Orbax saves a tree from memory, with copies, so a model goes in parts of about this size.
_PART_BYTES = 2**28
_FIRST_PART = converted.part_folder(0)  # By which a conversion is known, even an unfinished one.


def write_converted(
    checkpoint: Checkpoint,
    options: EngineOptions,
    small_files: Mapping[str, bytes],
    out: str,
    *,
    overwrite: bool,
) -> int:
    """Gives the bytes of weights that it wrote."""
    if "://" in out and not in_bucket(out):
        raise SetupError(f"--out must be a folder or a gs:// path, and {out} is neither")
    jax.config.update("jax_platforms", "cpu")  # Orbax starts JAX, which must take no chip.
    options = checkpoint.settle(options)
    tensors = read_checkpoint(checkpoint, read_config(checkpoint.config), options)
    sizes: list[int] = []
    checksums: dict[str, int] = {}
    try:
        with (_into_bucket if in_bucket(out) else _into_folder)(out, overwrite) as folder:
            for arrays in _parts(tensors):
                # On a thread, so that Ctrl-C waits for Orbax's writers before their folder goes.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(
                        _save, folder / converted.part_folder(len(sizes)), arrays
                    ).result()
                checksums |= {path: converted.checksum(array) for path, array in arrays.items()}
                sizes.append(sum(array.nbytes for array in arrays.values()))
            for name, content in small_files.items():
                (folder / name).write_bytes(content)
            manifest = converted.Manifest(
                converted.FORMAT_VERSION,
                quantization=options.quantization,
                parts=len(sizes),
                crc32=checksums,
            )
            text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
            (folder / converted.MANIFEST).write_bytes(text)
    except OSError as error:
        raise SetupError(f"cannot write {out}: {first_line(error)}") from error
    return sum(sizes)


def _parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, NDArray[Any]]]:
    part: dict[str, NDArray[Any]] = {}
    for name, tensor in tensors:
        if sum(array.nbytes for array in part.values()) >= _PART_BYTES:
            yield part
            part = {}
        part |= converted.stored_arrays(name, tensor)
    yield part


def _save(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    import orbax.checkpoint as orbax  # Late: it takes seconds, and a refusal should not.

    logging.getLogger("absl").setLevel(logging.ERROR)
    tree: dict[str, Any] = {}
    for path, array in arrays.items():
        *branches, leaf = path.split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = np.ascontiguousarray(array)
    # Weights hardly compress, and reading them would take several times as long.
    handler = orbax.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False)
    try:
        with orbax.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, tree)
    except ValueError as error:  # From TensorStore, as for a full disk.
        raise OSError(first_line(error)) from error
    # Orbax writes the local path in this marker, and only ever checks that it exists.
    (folder / "commit_success.txt").write_bytes(b"")


def _check_replaceable(out: str, names: Sequence[str], overwrite: bool) -> None:
    """So that a slip in --out cannot cost anything but an earlier conversion."""
    if not names:
        return
    if not any(name.startswith(_FIRST_PART) for name in names):
        raise SetupError(
            f"{out} is not empty, and is no converted checkpoint; choose another --out"
        )
    ours = (converted.MANIFEST, "weights", *CONFIG_FILES, *TOKENIZERS, *BESIDE_TOKENIZER)
    for name in names:
        if name.rstrip("/") not in ours and not re.match(r"weights/\d{5}(/|$)", name):
            raise SetupError(
                f"{out} holds {name}, which is no part of a converted checkpoint; "
                "move it, or choose another --out"
            )
    if not overwrite:
        raise SetupError(f"{out} already holds a checkpoint; pass --overwrite to replace it")


@contextlib.contextmanager
def _into_folder(out: str, overwrite: bool) -> Iterator[Path]:
    """Gives a folder beside `out`, which takes its place at the end."""
    target = Path(out).expanduser().resolve()

    def present() -> list[str]:
        parts = [f"weights/{part.name}" for part in target.glob("weights/*")]
        return sorted(os.listdir(target) + parts) if target.exists() else []

    _check_replaceable(out, present(), overwrite)
    if os.path.ismount(target) or target == Path.cwd():
        kind = "a mount point" if os.path.ismount(target) else "the working folder"
        raise SetupError(f"{out} is {kind}, so it cannot be put in place; give a folder in it")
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
        _check_replaceable(out, present(), overwrite)  # It may have been minutes.
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextlib.contextmanager
def _into_bucket(out: str, overwrite: bool) -> Iterator[Path]:
    """Gives a local folder, which is uploaded at the end. A bucket cannot rename a folder, so the
    old manifest goes first and the new one comes last."""
    store = Store(out)
    store.read(converted.MANIFEST)  # Fails now, if access is denied.
    _check_replaceable(out, store.names(), overwrite)
    store.write(f"{_FIRST_PART}/probe", b"")  # Or if the bucket is missing or read-only.
    store.delete(f"{_FIRST_PART}/probe")
    with tempfile.TemporaryDirectory(prefix="slipstream-") as work:
        yield Path(work)
        _check_replaceable(out, old := store.names(), overwrite)
        for name in sorted(old, key=lambda x: (x != converted.MANIFEST, x.startswith(_FIRST_PART))):
            store.delete(name)
        files = (str(path.relative_to(work)) for path in Path(work).rglob("*") if path.is_file())
        for name in sorted(files, key=lambda x: (x == converted.MANIFEST, "/" not in x, x)):
            store.write(name, Path(work, name).read_bytes())
