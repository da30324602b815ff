"""Shared by every format's reader: checks the stored arrays against the config, then reads them."""

import functools
import hashlib
import logging
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape, layer_of, plain_name, role_of
from slipstream_engine.platform.progress import with_progress

log = logging.getLogger(__name__)

# A plain name, and its array. That of a quantized module is `Levels` or `Blocks`, indexed alike.
NamedArray = tuple[str, Any]

FLOATS = ("bfloat16", "float16", "float32")
_VOCAB_PADDING = 128  # Google's Gemma 1 and 2 have 256,128 rows for their 256,000 tokens.


class StoredArray(NamedTuple):
    """An array in a checkpoint, not yet read."""

    name: str
    file: str
    shape: Shape
    dtype: str
    read: Callable[[], Any]


class Expected(NamedTuple):
    """The shape and dtypes that a stored array must have, and how to unpack it to plain tensors."""

    shape: Shape
    unpack: Callable[[NDArray[Any]], Iterable[NamedArray]]
    dtypes: tuple[str, ...] = FLOATS
    holds: tuple[str, ...] = ()  # The plain names. Only `huggingface.float_tensors` lists them.


def recipe_key(name: str) -> str:
    """A plain name's key in `ModelConfig.stored_recipes`."""
    return plain_name(role_of(name), layer_of(name))


def matrix_keys(config: ModelConfig) -> list[str]:
    """The keys of all of a model's matrices."""
    roles = ((role, layer) for layer in range(config.layers) for role in config.roles(layer))
    return list({plain_name(*each): None for each in roles if config.shape_of(*each)[1:]})


def checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


class Checksums:
    """Checksums arrays as they are read, on a thread that overlaps with their packing."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._taken: list[tuple[StoredArray, Future[int]]] = []

    def wrap(self, stored: Iterable[StoredArray]) -> list[StoredArray]:
        return [array._replace(read=functools.partial(self._read, array)) for array in stored]

    def by_file(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for array, taken in self._taken:
            line = f"{array.name} {array.dtype} {taken.result()}\n"
            found[array.file] = zlib.crc32(line.encode(), found.get(array.file, 0))
        return found

    def _read(self, array: StoredArray) -> NDArray[Any]:
        if self._taken:
            self._taken[-1][1].result()  # Wait, so that arrays cannot pile up in memory.
        content: NDArray[Any] = array.read()
        self._taken.append((array, self._thread.submit(checksum, content)))
        return content


def read_tensors(
    where: str,
    stored: Sequence[StoredArray],
    uses: Mapping[str, Expected],
    first: Container[str] = (),
) -> Iterator[NamedArray]:
    """Reads the arrays named in `first`, and then the rest in the order of `stored`.

    Every name, shape and dtype is checked before any array is read.
    """
    for array in stored:
        use = uses.get(array.name)
        if use and array.dtype not in use.dtypes:
            raise SetupError(
                f"{array.file}: {array.name} is stored as {array.dtype}, and not as "
                f"{' or '.join(use.dtypes)}; quantized weights need a quantization_config"
            )
        if use and array.shape != use.shape:
            raise SetupError(
                f"{array.file}: {array.name} has shape {list(array.shape)}, "
                f"but the config implies {list(use.shape)}"
            )
    present = {array.name for array in stored}
    if missing := [name for name in uses if name not in present]:
        raise SetupError(f"the weights in {where} have no tensor {first_of(missing)}")
    if extra := [array for array in stored if array.name not in uses]:
        raise SetupError(
            f"{extra[0].file} holds {first_of([array.name for array in extra])}, "
            "for which the config has no place"
        )
    in_order = sorted(stored, key=lambda array: array.name not in first)
    for array in with_progress(in_order, "Loading weights"):
        yield from uses[array.name].unpack(array.read())


def without(
    stored: Sequence[StoredArray], prefixes: tuple[str, ...], what: str
) -> list[StoredArray]:
    """Leaves out, with a notice, arrays that play no part in generating text."""
    if count := sum(array.name.startswith(prefixes) for array in stored):
        log.info("Leaving out %d arrays of %s", count, what)
    return [array for array in stored if not array.name.startswith(prefixes)]


def vocab_rows(config: ModelConfig, stored: Sequence[StoredArray], embedding: str) -> int:
    """How many rows to expect of an embedding that may be padded."""
    padded = config.vocab_size + _VOCAB_PADDING
    if not any(array.name == embedding and array.shape[:1] == (padded,) for array in stored):
        return config.vocab_size
    log.info("Leaving out the %d rows that pad the vocabulary", _VOCAB_PADDING)
    return padded


def without_tied_head(
    config: ModelConfig, where: str, tensors: Iterable[NamedArray]
) -> Iterator[NamedArray]:
    """Drops a stored head that the config ties, after checking that it equals the embedding."""
    digests = set()
    for name, array in tensors:
        if config.tied_head and name in ("embedding", "head"):
            digest = hashlib.sha1(usedforsecurity=False)
            for first in range(0, len(array), 256):
                digest.update(array[first : first + 256].astype(np.float32).tobytes())
            digests.add(digest.digest())
            if len(digests) > 1:
                raise SetupError(
                    f"the head in {where} differs from the embedding, but the config ties them; "
                    "set tie_word_embeddings to false"
                )
        if not (config.tied_head and name == "head"):
            yield name, array


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if names[1:] else "")
