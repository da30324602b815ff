"""Writes a converted checkpoint, whole or not at all."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints import converted
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.checkpoints.store import Store, in_bucket
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import Tensor

# Orbax saves a tree from memory, with copies, so a model goes in parts of about this size.
_PART_BYTES = 2**28


def write_converted(
    checkpoint: Checkpoint,
    options: EngineOptions,
    small_files: Mapping[str, bytes],
    out: str,
    *,
    overwrite: bool,
) -> int:
    """Gives the bytes of weights that it wrote."""
    jax.config.update("jax_platforms", "cpu")  # Orbax starts JAX, which must take no chip.
    options = checkpoint.settle(options)
    tensors = read_checkpoint(checkpoint, read_config(checkpoint.config), options)
    sizes: list[int] = []
    try:
        with (_into_bucket if in_bucket(out) else _into_folder)(out, overwrite) as folder:
            for arrays in _parts(tensors):
                _save(folder / converted.part_folder(len(sizes)), arrays)
                sizes.append(sum(array.nbytes for array in arrays.values()))
            for name, content in small_files.items():
                (folder / name).write_bytes(content)
            manifest = converted.Manifest(
                converted.FORMAT_VERSION, quantization=options.quantization, parts=len(sizes)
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


def _check_replaceable(out: str, names: Iterable[str], overwrite: bool) -> None:
    """So that a slip in --out cannot cost anything but an earlier conversion."""
    if not (names := list(names)):
        return
    if not any(name == converted.MANIFEST or name.startswith("weights/00000/") for name in names):
        raise SetupError(
            f"{out} is not empty, and is no converted checkpoint; choose another --out"
        )
    if not overwrite:
        raise SetupError(f"{out} already holds a checkpoint; pass --overwrite to replace it")


@contextlib.contextmanager
def _into_folder(out: str, overwrite: bool) -> Iterator[Path]:
    """Gives a folder beside `out`, which takes its place at the end."""
    target = Path(out).expanduser().resolve()

    def present() -> list[str]:
        return os.listdir(target) if target.exists() else []

    _check_replaceable(out, present(), overwrite)
    if os.path.ismount(target):
        raise SetupError(
            f"{out} is a mount point, so it cannot be put in place; give a folder in it"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as work:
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
    with tempfile.TemporaryDirectory(prefix="slipstream-") as work:
        yield Path(work)
        _check_replaceable(out, old := store.names(), overwrite)
        for name in sorted(old, key=lambda name: name != converted.MANIFEST):
            store.delete(name)
        files = (str(path.relative_to(work)) for path in Path(work).rglob("*") if path.is_file())
        # Weights first, by which --overwrite knows an unfinished upload for ours.
        for name in sorted(files, key=lambda x: (x == converted.MANIFEST, "/" not in x, x)):
            store.write(name, Path(work, name).read_bytes())
