"""A quantized matrix once it is unpacked, which is either kept or dequantized."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.quantized.scheme import Scheme
from slipstream_engine.quantization import INT4_GROUPS, ZERO_STEPS, Recipe, Tensor
from slipstream_engine.sizes import round_up

_ELEMENTS_AT_ONCE = 1 << 17  # So that no copy is as large as the matrix.


@dataclass(frozen=True)
class Levels:
    """A weight is (value - zero) * scale. A stack of experts has one more axis, in front."""

    scheme: Scheme
    values: NDArray[Any]  # [outputs, inputs], in FP8 or in int8 around the middle level
    scales: NDArray[np.float32]  # [outputs, groups]
    zeros: NDArray[np.int8]  # [outputs, groups]
    groups: NDArray[Any]  # [inputs]: the group of each

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Levels":
        values, scales, zeros = self.values[rows], self.scales[rows], self.zeros[rows]
        return dataclasses.replace(self, values=values, scales=scales, zeros=zeros)

    def astype(self, dtype: Any) -> NDArray[Any]:
        """The weights, which are exact in float32."""
        weights, has_zeros = np.empty(self.values.shape, dtype), self.zeros.any()
        # NumPy looks a byte up far faster than it converts FP8.
        floats = np.arange(256, dtype=np.uint8).view(self.values.dtype).astype(np.float32)
        step = max(1, _ELEMENTS_AT_ONCE // len(self.groups))
        for first in range(0, len(self), step):
            some = self[first : first + step]
            levels = floats.take(some.values.view(np.uint8))
            if has_zeros:
                levels -= some.zeros.take(self.groups, axis=1)
            with np.errstate(all="ignore"):  # The loader refuses weights that are not finite.
                weights[first : first + step] = levels * some.scales.take(self.groups, axis=1)
        return weights

    def as_tensor(self, recipe: Recipe) -> Tensor:
        """In this recipe if it holds the same weights, and otherwise unquantized."""
        inputs = len(self.groups)
        if recipe != self.scheme.recipe(inputs):
            return Tensor("none", self.astype(np.float32))
        if recipe == "int8":
            return Tensor(recipe, np.ascontiguousarray(self.values), self.scales[:, 0].copy())
        size = INT4_GROUPS[recipe].size
        values = np.zeros((len(self), round_up(inputs, size)), np.int8)
        values[:, :inputs] = self.values
        scales, zeros = (x.take(self.groups[::size], axis=1) for x in (self.scales, self.zeros))
        return Tensor(recipe, values, scales, zeros * np.int8(ZERO_STEPS))
