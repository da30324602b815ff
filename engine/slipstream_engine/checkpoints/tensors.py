"""Reads tensors from safetensors files, one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors asks for.)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from slipstream_engine.errors import SetupError, first_line

_FLOAT_TYPES = ("BF16", "F16", "F32")


class Safetensors:
    def __init__(self, files: Sequence[Path]) -> None:
        self._folder = files[0].parent
        self._file_of: dict[str, Path] = {}
        for path in files:
            with _open(path) as file:
                self._file_of |= dict.fromkeys(file.keys(), path)

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self._file_of:
            raise SetupError(f"the weights in {self._folder} have no tensor {name}")
        # Opened anew each time, or the whole mapped file would count as resident memory.
        with _open(self._file_of[name]) as file:
            header = file.get_slice(name)
            if header.get_dtype() not in _FLOAT_TYPES:
                raise SetupError(
                    f"{name} is stored as {header.get_dtype()}; "
                    f"only {', '.join(_FLOAT_TYPES)} weights can be loaded"
                )
            if tuple(header.get_shape()) != shape:
                raise SetupError(
                    f"{name} has shape {header.get_shape()}, but config.json implies {list(shape)}"
                )
            tensor: NDArray[Any] = file.get_tensor(name)
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise SetupError(
            f"{path} is not a whole safetensors file ({first_line(error)}); download it again"
        ) from error
