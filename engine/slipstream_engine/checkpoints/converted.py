"""Slipstream's own format, which `slipstream convert` writes. docs/models.md specifies it."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.store import Store
from slipstream_engine.checkpoints.tensors import (
    Expected,
    NamedArray,
    checksum,
    read_tensors,
    recipe_key,
)
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import INPUT_UNITS, INT4_GROUPS, Recipe, Tensor
from slipstream_engine.sizes import round_up

MANIFEST = "slipstream.json"  # Written last, so only a complete checkpoint has it.
# While a conversion in a bucket is being replaced, this folder in it holds the old one.
PREVIOUS = "slipstream.previous"
FORMAT_VERSION = 2


class _Version(msgspec.Struct):
    format_version: int


class Manifest(_Version, kw_only=True):
    quantization: Quantization
    # Each matrix's, as in `ModelConfig.stored_recipes`.
    recipes: dict[str, Recipe]
    parts: Annotated[int, msgspec.Meta(gt=0)]
    # The CRC-32 of each array, by its path. Orbax itself checks only its metadata.
    crc32: dict[str, int]
    files: dict[str, int] | None = None  # The CRC-32 of each small file.


class _FirstManifest(Manifest, kw_only=True):
    recipes: dict[str, Recipe] = {}


def part_folder(index: int) -> str:
    return f"weights/{index:05}"


def read_manifest(store: Store, name: str = MANIFEST) -> Manifest | None:
    if (content := store.read(name)) is None:
        return None
    path, content = f"{store.location}/{name}", content.removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(content, type=_Version).format_version
        if version not in range(1, FORMAT_VERSION + 1):
            raise SetupError(
                f"{path} has format version {version}, and this Slipstream reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        if version == 1:
            return _migrated(msgspec.json.decode(content, type=_FirstManifest))
        return msgspec.json.decode(content, type=Manifest)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is damaged: {error}") from error


def _migrated(manifest: _FirstManifest) -> Manifest:
    """Version 1 had one recipe for all matrices, but int4 kept the embedding and head in int8."""
    recipe = manifest.quantization
    for path in manifest.crc32:
        if (name := path.removesuffix("/values")) != path:
            is_wider = recipe == "int4" and name in ("embedding", "head")
            manifest.recipes[name] = "int8" if is_wider else recipe
    return manifest


def stored_arrays(name: str, tensor: Tensor) -> dict[str, NDArray[Any]]:
    """The arrays that store a tensor, by their paths in the Orbax tree."""
    recipe, values, scales, zeros = tensor
    if scales is None:
        return {name: values}
    if recipe in INT4_GROUPS:
        nibbles = (values + np.int8(8)).view(np.uint8)
        values = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    leaves = {"values": values, "scales": scales, "zeros": zeros}
    return {f"{name}/{leaf}": array for leaf, array in leaves.items() if array is not None}


def read_converted(location: str, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    if not (manifest := read_manifest(Store(location))):
        raise SetupError(f"{location} no longer has its {MANIFEST}")
    stored = []
    for index in range(manifest.parts):
        part = Store(f"{location}/{part_folder(index)}")
        if not (arrays := part.arrays()):
            raise SetupError(f"{part.location} is missing or empty; copy the checkpoint again")
        stored += arrays
    uses: dict[str, Expected] = {}
    recipes: dict[str, Recipe] = {}
    has_zeros = manifest.format_version > 1  # Every zero point of version 1 is 0.
    for name, shape in config.tensors().items():
        recipes[name] = manifest.recipes.get(recipe_key(name), "none") if shape[1:] else "none"
        uses |= _uses(name, shape, recipes[name], has_zeros=has_zeros)
    verified = _verified(read_tensors(location, stored, uses), manifest, location)
    return _joined(verified, recipes, has_zeros=has_zeros)


def _verified(
    arrays: Iterable[NamedArray], manifest: Manifest, location: str
) -> Iterator[NamedArray]:
    for path, array in arrays:
        if checksum(array) != manifest.crc32.get(path):
            raise SetupError(
                f"{path} in {location} does not match its checksum; copy the checkpoint again"
            )
        yield path, array


def _uses(name: str, shape: Shape, recipe: Recipe, *, has_zeros: bool) -> dict[str, Expected]:
    if recipe == "none":
        return {name: Expected(shape, lambda array: [(name, array)])}

    def use(leaf: str, shape: Shape, dtype: Any) -> dict[str, Expected]:
        path = f"{name}/{leaf}"
        return {path: Expected(shape, lambda array: [(path, array)], (np.dtype(dtype).name,))}

    outputs, inputs = shape[0], round_up(shape[1], INPUT_UNITS[recipe])
    if not (groups := INT4_GROUPS.get(recipe)):
        return use("values", (outputs, inputs), np.int8) | use("scales", (outputs,), np.float32)
    by_group = (outputs, inputs // groups.size)
    return (
        use("values", (outputs, inputs // 2), np.uint8)
        | use("scales", by_group, groups.scale_dtype)
        | (use("zeros", by_group, np.int8) if has_zeros and groups.has_zeros else {})
    )


def _joined(
    arrays: Iterable[NamedArray], recipes: Mapping[str, Recipe], *, has_zeros: bool
) -> Iterator[tuple[str, Tensor]]:
    """The inverse of `stored_arrays`."""
    incomplete: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for path, array in arrays:
        if path in recipes:
            yield path, Tensor("none", array)
            continue
        name, _, leaf = path.rpartition("/")
        incomplete[name][leaf], groups = array, INT4_GROUPS.get(recipes[name])
        if len(incomplete[name]) < 2 + bool(has_zeros and groups and groups.has_zeros):
            continue
        tensor = Tensor(recipes[name], **incomplete.pop(name))
        yield name, _unpacked(tensor) if groups else tensor


def _unpacked(tensor: Tensor) -> Tensor:
    recipe, packed, scales, zeros = tensor
    assert scales is not None
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    if zeros is None and INT4_GROUPS[recipe].has_zeros:
        zeros = np.zeros(scales.shape, np.int8)
    return Tensor(recipe, nibbles.view(np.int8) - np.int8(8), scales, zeros)
