"""A model on a mesh: the shapes and shardings of its weights and cache, before any allocation."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import itemsize_bits
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from slipstream_engine.contract import Limits
from slipstream_engine.kernels.cpu.ops import CpuKernels
from slipstream_engine.kernels.interface import Kernels, Matrix
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.config import Attention, ModelConfig
from slipstream_engine.models.decoder import Cache
from slipstream_engine.models.parameters import Weights
from slipstream_engine.options import EngineOptions, KvCacheDtype, Quantization
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.weights import sharding

# A jax.ShapeDtypeStruct, standing where the code expects the array that it describes.
ArrayType = Any

TPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Without this, each step would copy the embedding into vector memory to read a few rows of it.
    "xla_max_cross_program_prefetches": 0,
    # Layers share their code. The compiler would do that only when memory is short, and
    # otherwise makes twenty times as much, in several times as long.
    "xla_tpu_enable_deduplicated_calls": "ENABLED",
}
# XLA on a CPU hands large sums to a library that adds in another order. In the norms that the C++
# kernels leave to XLA, a row's result would then depend on the size of its batch.
_CPU_NORM_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


@dataclass(frozen=True, kw_only=True)
class Model:
    """Every sharded array stacks its shards along the first axis, whatever their layout."""

    config: ModelConfig
    mesh: Mesh | AbstractMesh  # An abstract one is enough to plan with.
    platform: str
    kernels: Kernels
    dtype: np.dtype[Any]
    quantization: Quantization
    kv_cache_dtype: KvCacheDtype
    compiler_options: Mapping[str, Any]

    def replicated(self, shape: tuple[int, ...], dtype: Any) -> ArrayType:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec())
        )

    def replicated_like(self, arrays: Any) -> Any:
        """The types of a tree of arrays, with each whole on every device."""
        return jax.tree.map(lambda array: self.replicated(array.shape, array.dtype), arrays)

    def sharded(self, shard_shape: tuple[int, ...], dtype: Any) -> ArrayType:
        shape = (self.mesh.size * shard_shape[0], *shard_shape[1:])
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self.mesh, PartitionSpec(AXIS))
        )

    def weight_type(self, source: sharding.Source) -> Matrix | ArrayType:
        shape, stacked = source.shard_shape(), (source.experts,) if source.experts else ()
        if len(shape) == 1:
            return self.sharded((*stacked, *shape), np.float32)
        outputs, inputs = shape
        values, scales, zeros = jax.tree.map(
            lambda array: self.sharded((*stacked, *array.shape), array.dtype),
            self.kernels.packed_types(outputs, inputs, source.recipe),
        )
        return Matrix(
            values=values,
            scales=scales,
            zeros=zeros,
            recipe=source.recipe,
            outputs=outputs,
            inputs=inputs,
            experts=source.experts,
        )

    def weight_sources(self) -> Weights[sharding.Source, sharding.Source]:
        return sharding.weight_sources(self.config, self.mesh.size, self.quantization)

    def weight_types(self) -> Weights[Matrix, ArrayType]:
        return self._weight_types

    @functools.cached_property  # Planning asks many times, and experts have thousands of names.
    def _weight_types(self) -> Weights[Matrix, ArrayType]:
        types: Weights[Matrix, ArrayType] = jax.tree.map(self.weight_type, self.weight_sources())
        return types

    def cache_types(self, limits: Limits) -> Cache:
        counts, arrays = limits.pools._asdict(), cache_layout(self.config, limits.windows).arrays
        types = {
            x: self.layer_cache_type(x[1], limits.page_size, counts[x[0]]) for x in set(arrays)
        }
        return tuple(types[array] for array in arrays)

    def layer_cache_type(self, layer: Attention | DeltaNet, page_size: int, count: int) -> Any:
        """`Pages` or `States`, with so many of them."""
        if isinstance(layer, DeltaNet):
            one: Any = self.kernels.state_type(layer.per_shard(self.mesh.size))
        else:
            kv_heads = sharding.kv_heads_per_shard(layer, self.mesh.size)
            int8 = self.kv_cache_dtype == "int8"
            one = self.kernels.page_type(kv_heads, layer.head_size, page_size, int8=int8)
        return jax.tree.map(lambda part: self.sharded((count, *part.shape), part.dtype), one)


def make_model(
    config: ModelConfig, mesh: Mesh | AbstractMesh, platform: str, options: EngineOptions
) -> Model:
    dtype = np.dtype(jnp.float32 if options.dtype == "float32" else jnp.bfloat16)
    kernels = select_kernels(platform, dtype, options)
    return Model(
        config=config,
        mesh=mesh,
        platform=platform,
        kernels=kernels,
        dtype=dtype,
        quantization=options.quantization,
        kv_cache_dtype=options.kv_cache_dtype,
        compiler_options=_compiler_options(config, platform, kernels),
    )


def _compiler_options(config: ModelConfig, platform: str, kernels: Kernels) -> Mapping[str, Any]:
    if platform == "tpu":
        return TPU_COMPILER_OPTIONS
    has_norms_in_xla = not {"query_norm", "mlp_out_norm"}.isdisjoint(config.tensor_names)
    return _CPU_NORM_OPTIONS if isinstance(kernels, CpuKernels) and has_norms_in_xla else {}


def abstract_model(
    config: ModelConfig, shards: int, platform: str, options: EngineOptions
) -> Model:
    """A model on a mesh that has no devices, for planning."""
    return make_model(config, AbstractMesh((shards,), (AXIS,)), platform, options)


def zeros_of(array: ArrayType) -> jax.Array:
    shard = array.sharding.shard_shape(array.shape)
    zeros: jax.Array = jax.make_array_from_callback(
        array.shape, array.sharding, lambda _: np.zeros(shard, array.dtype)
    )
    return zeros


def device_bytes(types: Any) -> int:
    """The bytes that a tree of array types takes on one device."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * itemsize_bits(array.dtype) // 8
        for array in jax.tree.leaves(types)
    )
