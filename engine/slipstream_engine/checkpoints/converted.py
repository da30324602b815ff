"""Slipstream's own format, which `slipstream convert` writes. docs/models.md specifies it."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.store import Store
from slipstream_engine.checkpoints.tensors import Expected, NamedArray, checksum, read_tensors
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape, layer_of, role_of
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import GROUP, INPUT_UNITS, Recipe, Tensor
from slipstream_engine.sizes import round_up

MANIFEST = "slipstream.json"  # Written last, so only a complete checkpoint has it.
# While a conversion in a bucket is being replaced, this folder in it holds the old one.
PREVIOUS = "slipstream.previous"
FORMAT_VERSION = 1


class _Version(msgspec.Struct):
    format_version: int


class Manifest(_Version, kw_only=True):
    quantization: Quantization
    parts: Annotated[int, msgspec.Meta(gt=0)]
    # The CRC-32 of each array, by its path. Orbax itself checks only its metadata.
    crc32: dict[str, int]
    files: dict[str, int] | None = None  # The CRC-32 of each small file.


def part_folder(index: int) -> str:
    return f"weights/{index:05}"


def read_manifest(store: Store, name: str = MANIFEST) -> Manifest | None:
    if (content := store.read(name)) is None:
        return None
    path, content = f"{store.location}/{name}", content.removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(content, type=_Version).format_version
        if version != FORMAT_VERSION:
            raise SetupError(
                f"{path} has format version {version}, and this Slipstream reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        return msgspec.json.decode(content, type=Manifest)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is damaged: {error}") from error


def stored_arrays(name: str, tensor: Tensor) -> dict[str, NDArray[Any]]:
    """The arrays that store a tensor, by their paths in the Orbax tree."""
    recipe, values, scales, _ = tensor
    if scales is None:
        return {name: values}
    if recipe == "int4":
        nibbles = (values + np.int8(8)).view(np.uint8)
        values = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return {f"{name}/values": values, f"{name}/scales": scales}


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
    recipes = {}
    for name, shape in config.tensors().items():
        recipes[name] = recipe_for(config, role_of(name), layer_of(name), manifest.quantization)
        uses |= _uses(name, shape, recipes[name])
    return _joined(_verified(read_tensors(location, stored, uses), manifest, location), recipes)


def _verified(
    arrays: Iterable[NamedArray], manifest: Manifest, location: str
) -> Iterator[NamedArray]:
    for path, array in arrays:
        if checksum(array) != manifest.crc32.get(path):
            raise SetupError(
                f"{path} in {location} does not match its checksum; copy the checkpoint again"
            )
        yield path, array


def _uses(name: str, shape: Shape, recipe: Recipe) -> dict[str, Expected]:
    if recipe == "none":
        return {name: Expected(shape, lambda array: [(name, array)])}

    def use(leaf: str, shape: Shape, dtype: str) -> dict[str, Expected]:
        path = f"{name}/{leaf}"
        return {path: Expected(shape, lambda array: [(path, array)], (dtype,))}

    outputs, inputs = shape[0], round_up(shape[1], INPUT_UNITS[recipe])
    if recipe == "int4":
        scales = use("scales", (outputs, inputs // GROUP), "bfloat16")
        return use("values", (outputs, inputs // 2), "uint8") | scales
    return use("values", (outputs, inputs), "int8") | use("scales", (outputs,), "float32")


def _joined(
    arrays: Iterable[NamedArray], recipes: dict[str, Recipe]
) -> Iterator[tuple[str, Tensor]]:
    """The inverse of `stored_arrays`."""
    incomplete = {}
    for path, array in arrays:
        if path in recipes:
            yield path, Tensor("none", array)
            continue
        incomplete[path], name = array, path.rpartition("/")[0]
        if {f"{name}/values", f"{name}/scales"} <= incomplete.keys():
            values = incomplete.pop(f"{name}/values")
            if recipes[name] == "int4":
                nibbles = np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
                values = nibbles.view(np.int8) - np.int8(8)
            scales = incomplete.pop(f"{name}/scales")
            zeros = np.zeros(scales.shape, np.int8) if recipes[name] == "int4" else None
            yield name, Tensor(recipes[name], values, scales, zeros)
