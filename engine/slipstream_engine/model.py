"""A model as laid out on a mesh: the types of its weights and cache, before any exists."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slipstream_engine import sharding
from slipstream_engine.devices import AXIS
from slipstream_engine.kernels.interface import Kernels, Matrix
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.decoder import Weights
from slipstream_engine.options import Quantization

# A jax.ShapeDtypeStruct, standing where the code expects the array that it describes.
ArrayType = Any


@dataclass(frozen=True, kw_only=True)
class Model:
    """Every split array is its shards stacked along the first axis, whatever their layout."""

    config: ModelConfig
    mesh: Mesh
    kernels: Kernels
    dtype: np.dtype[Any]
    quantization: Quantization

    def whole(self, shape: tuple[int, ...], dtype: Any) -> ArrayType:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec())
        )

    def split(self, shard_shape: tuple[int, ...], dtype: Any) -> ArrayType:
        shape = (self.mesh.size * shard_shape[0], *shard_shape[1:])
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec(AXIS))
        )

    def matrix_type(self, source: sharding.MatrixSource) -> Matrix:
        outputs, inputs = source.shard_shape
        quantized = self.quantization == "int8"
        dtype = np.dtype(np.int8) if quantized else self.dtype
        return Matrix(
            values=self.split(self.kernels.packed_shape(outputs, inputs, dtype), dtype),
            scales=self.split((outputs,), np.float32) if quantized else None,
            outputs=outputs,
            inputs=inputs,
        )

    def weight_types(self) -> Weights[Matrix, ArrayType]:
        def type_of(source: sharding.MatrixSource | sharding.VectorSource) -> Any:
            if isinstance(source, sharding.VectorSource):
                return self.whole((source.size,), np.float32)
            return self.matrix_type(source)

        types: Weights[Matrix, ArrayType] = jax.tree.map(
            type_of, sharding.weight_sources(self.config, self.mesh.size)
        )
        return types

    def cache_types(self, page_size: int, page_count: int) -> tuple[ArrayType, ...]:
        kv_heads = sharding.kv_heads_per_shard(self.config, self.mesh.size)
        page = self.kernels.page_type(kv_heads, self.config.head_size, page_size)
        return (self.split((page_count, *page.shape), page.dtype),) * self.config.layers
