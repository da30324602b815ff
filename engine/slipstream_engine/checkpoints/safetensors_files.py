"""Lists and reads the arrays in a folder's safetensors files, whatever their names mean."""

import functools
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # It also teaches NumPy the name "bfloat16", which safetensors asks for.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from slipstream_engine.checkpoints.tensors import StoredArray
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import read_json

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
DTYPES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn"}


def weight_files(folder: Path) -> list[str]:
    return sorted(set(_index(folder).values())) or [SINGLE]


def stored_arrays(folder: Path) -> list[StoredArray]:
    """Lists arrays in file order, because a mounted bucket is far faster at sequential reads."""
    file_of, stored = _index(folder), []
    if not file_of and (folder / INDEX).exists():
        log.warning("Reading %s, and not the files that %s names", folder / SINGLE, INDEX)
    for path in (folder / name for name in weight_files(folder)):
        file, starts = _open(path), functools.cache(functools.partial(_starts, path))
        for name in file.offset_keys():
            if file_of.get(name, path.name) == path.name:
                header = file.get_slice(name)
                dtype = DTYPES.get(header.get_dtype(), header.get_dtype())
                read = functools.partial(_read, file, path, name, starts)
                stored.append(StoredArray(name, str(path), tuple(header.get_shape()), dtype, read))
    return stored


def _index(folder: Path) -> dict[str, str]:
    """Maps each tensor to its file. The map is empty for a model in one file.

    Saving a model over an earlier one can leave that one's index. So a whole model.safetensors
    comes first, as in transformers.
    """
    path, has_single = folder / INDEX, (folder / SINGLE).is_file()
    if not path.exists() or (has_single and _is_cut(path)):
        return {}
    file_of = _read_index(path)
    if not has_single or SINGLE in file_of.values():
        return file_of
    if not any((folder / name).is_file() for name in set(file_of.values())):
        return {}
    lacking = file_of.keys() - set(_open(folder / SINGLE).keys())
    return {} if all(x.endswith(("lm_head.weight", "inv_freq")) for x in lacking) else file_of


def _is_cut(path: Path) -> bool:
    try:
        read_json(path)
    except SetupError:
        return True
    return False


def _read_index(path: Path) -> dict[str, str]:
    file_of = read_json(path).get("weight_map")
    if not isinstance(file_of, dict) or set(map(type, file_of.values())) != {str}:
        raise SetupError(f"{path} needs a weight_map from tensor names to file names")
    for name in set(file_of.values()):
        if Path(name).name != name:
            raise SetupError(f"{path} names a file outside its folder: {name}")
    return file_of


def _open(path: Path) -> Any:
    try:
        # Read each tensor in one call. A mapped file is read page by page, and counts as resident.
        return safe_open(path, framework="numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise SetupError(
            f"{path} is not a whole safetensors file ({first_line(error)}); download it again"
        ) from error


def _read(file: Any, path: Path, name: str, starts: Callable[[], dict[str, int]]) -> NDArray[Any]:
    header = file.get_slice(name)
    try:
        if header.get_dtype() != "F8_E4M3":
            array: NDArray[Any] = file.get_tensor(name)
        else:  # safetensors cannot give FP8 to NumPy.
            shape = header.get_shape()
            content = np.fromfile(path, np.uint8, math.prod(shape), offset=starts()[name])
            array = content.view(ml_dtypes.float8_e4m3fn).reshape(shape)
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise SetupError(f"cannot read {name} in {path}: {first_line(error)}") from error
    return array


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor starts in a file: after the header, and the 8 bytes that give its size."""
    with path.open("rb") as file:
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}
