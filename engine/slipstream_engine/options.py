"""The engine's settings, as a user gives them. None leaves the choice to the engine."""

import contextlib
import ipaddress
from dataclasses import dataclass
from typing import Literal, NamedTuple

Device = Literal["auto", "tpu", "gpu", "cpu"]
Dtype = Literal["auto", "bfloat16", "float32"]
Quantization = Literal["none", "int8", "w8a8", "int4"]
KvCacheDtype = Literal["auto", "int8"]
LoadFormat = Literal["auto", "dummy"]
RopeOrder = Literal["auto", "halves", "interleaved"]
# "reference" is XLA alone. The rest are builds of the C++ kernels.
CpuKernelVariant = Literal[
    "auto", "avx512-vnni", "avx512", "avx2", "portable", "vnni-emulated", "reference"
]
# "auto" takes Pallas if it passes its check on the chip, and otherwise XLA.
TpuKernels = Literal["auto", "pallas", "xla"]


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What a model's name leaves unsaid."""

    revision: str | None = None
    hf_config_path: str | None = None
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    rope_order: RopeOrder = "auto"


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """This machine's place among those that one model is split over."""

    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501

    @property
    def is_on_one_machine(self) -> bool:
        """No name is looked up, since a pod's resolves only some time after it starts."""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.master_addr).is_loopback
        return self.master_addr.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: Device = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization = "none"
    kv_cache_dtype: KvCacheDtype = "auto"
    load_format: LoadFormat = "auto"
    tensor_parallel_size: int | None = None
    data_parallel_size: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_prefill_beside_decodes: int | None = None
    block_size: int | None = None
    kv_cache_memory_bytes: int | None = None
    compile_cache: bool = True
    cpu_kernels: CpuKernelVariant = "auto"
    cpu_threads: int | None = None
    tpu_kernels: TpuKernels = "auto"
    # These four tune the Pallas kernel. Only a chip can show which values are best.
    tpu_kv_pages_per_block: int | None = None
    tpu_queries_per_block: int | None = None
    tpu_unroll: bool = False
    tpu_bounds_checks: bool = True


class PlatformDefaults(NamedTuple):
    """What the options of the same names default to on one platform. None is no limit."""

    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    max_prefill_beside_decodes: int | None = None
    kv_cache_memory_bytes: int | None = None


PLATFORM_DEFAULTS = {
    # A CPU shares its memory with everything else, and takes milliseconds for each prompt token.
    "cpu": PlatformDefaults(
        max_num_seqs=64,
        max_num_batched_tokens=512,
        block_size=16,
        max_prefill_beside_decodes=64,
        kv_cache_memory_bytes=2 * 2**30,
    ),
    "gpu": PlatformDefaults(max_num_seqs=256, max_num_batched_tokens=2048, block_size=32),
    # Each page is one copy from HBM, and starting a copy takes about as long as moving 16 KiB.
    "tpu": PlatformDefaults(max_num_seqs=256, max_num_batched_tokens=2048, block_size=128),
}
