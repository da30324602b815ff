"""MXFP4, in which gpt-oss's experts are published: its quantization_config and its blocks."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.quantized.scheme import Method, Module, Scheme, listed_in
from slipstream_engine.quantization import INT4_GROUPS, Recipe, Tensor

_SCHEME = Scheme("mxfp4", 4, is_float=True, group=INT4_GROUPS["mxfp4"].size)
_NAN_SCALE = 255
_LARGEST_SCALE = 252  # With a larger one, a value of 6 is infinity in float32.

# An E2M1 number has its sign in the highest bit, and a byte holds two, the first in its low half.
_LEVELS = np.r_[0:8, 0:-8:-1].astype(np.int8)
_LEVEL_PAIRS = np.stack([np.tile(_LEVELS, 16), np.repeat(_LEVELS, 16)], axis=1)  # [bytes, 2]


class _Config(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


def read_method(content: dict[str, Any]) -> Method:
    is_skipped = listed_in(msgspec.convert(content, _Config).modules_to_not_convert or ())

    def scheme_of(module: Module) -> Scheme | None:
        return _SCHEME if module.kind == "stack" and not is_skipped(module) else None

    return Method(scheme_of, only_experts=True)


@dataclass(frozen=True)
class Blocks:
    """A matrix that is indexed like `Levels`. A stack of experts stays packed until each is cut."""

    codes: NDArray[np.uint8]  # [outputs, groups, group size / 2]
    scales: NDArray[np.uint8]  # [outputs, groups]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Blocks":
        return Blocks(self.codes[rows], self.scales[rows])

    def as_tensor(self, recipe: Recipe) -> Tensor:
        assert recipe == "mxfp4"
        # Indexing, unlike `take`, makes no wide copy of the indices.
        levels = _LEVEL_PAIRS.view(np.int16)[:, 0][self.codes].reshape(len(self), -1).view(np.int8)
        return Tensor(recipe, levels, self.scales.copy())  # A view would hold the whole stack's.


def unpack_blocks(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Blocks:
    if (largest := scales.max()) > _LARGEST_SCALE:
        meaning = "stands for NaN" if largest == _NAN_SCALE else "overflows float32"
        raise ValueError(f"it has a scale of {largest}, which {meaning}")
    return Blocks(codes, scales)
