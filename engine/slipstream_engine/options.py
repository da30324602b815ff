"""The engine's options. None leaves the choice to the engine.

A field is the whole declaration of an option: its annotation gives the type and the range, and the
string below it is the help. The flag, its variable, the `LLM` argument and the entry in
docs/reference.md (`make reference`) all follow from it.

The scheduler sees an option only through `contract.Limits`, which planning/memory.py fills in. The
hosts of a slice must agree on each option that the server's launch/multihost.py does not exempt.
"""

import contextlib
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS
from slipstream_engine.speculative_config import SpeculativeConfig, parse_speculative_config


@dataclass(frozen=True, kw_only=True)
class Flag:
    """Says how to read an option's text, where the type alone does not."""

    min: float | None = None
    max: float | None = None
    min_open: bool = False
    parse: Callable[[str], object] | None = None  # It raises ValueError for bad text.
    metavar: str | None = None


def scaled(text: str) -> int | None:
    """As vLLM reads a number with a letter after it: 8k is 8000, and 8K is 8192."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip())):
        return None
    base = 1000 if match[2].islower() else 1024
    return int(Decimal(match[1]) * base ** " KMGT".index(match[2].upper()))


def parse_bytes(text: str) -> int:
    if (size := scaled(text)) is not None:
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)(?:i?B)?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500M or 4G")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2].upper() or " "))


Count = Annotated[int, Flag(min=1)]
Bytes = Annotated[int, Flag(parse=parse_bytes, metavar="SIZE")]
Device = Literal["auto", "tpu", "gpu", "cpu"]
Dtype = Literal["auto", "bfloat16", "float32"]
Quantization = Literal["none", "int8", "w8a8", "int4"]
KvCacheDtype = Literal["auto", "int8"]
RopeOrder = Literal["auto", "halves", "interleaved"]
CpuKernelVariant = Literal[
    "auto", "avx512-vnni", "avx512", "avx2", "portable", "vnni-emulated", "reference"
]


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Where the model's files come from, beyond what its name says."""

    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""
    hf_config_path: Annotated[str, Flag(metavar="CONFIG")] | None = None
    """The config for weights that have none: a preset, config.json, folder or hub name."""
    tokenizer: Annotated[str, Flag(metavar="PATH")] | None = None
    """A tokenizer's file, folder or hub name, to replace the model's."""
    skip_tokenizer_init: bool = False
    """Use no tokenizer, so that prompts and answers are token ids."""
    rope_order: RopeOrder = "auto"
    """How a MaxText checkpoint orders each head's RoPE dimensions."""


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """This machine's place among those that one model is split over. Only `serve` takes these."""

    nnodes: Count = 1
    """Hosts that one replica spans. Each runs the same command."""
    node_rank: Annotated[int, Flag(min=0)] = 0
    """This host's number. Host 0 takes the requests."""
    master_addr: Annotated[str, Flag(metavar="HOST")] = "127.0.0.1"
    """The address at which the other hosts reach host 0."""
    master_port: Annotated[int, Flag(min=1, max=65534)] = 29501
    """The hosts connect to this port and the next."""

    @property
    def is_on_one_machine(self) -> bool:
        """No name is looked up, since a pod's name resolves only some time after it starts."""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.master_addr).is_loopback
        return self.master_addr.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """What decides the layout, the memory and the programs. `slipstream plan` takes these too."""

    dtype: Dtype = "auto"
    """The type of the weights and the KV cache, where auto means bfloat16."""
    quantization: Quantization = "none"
    """How to quantize the weights as they load. A quantized checkpoint keeps those that it can."""
    kv_cache_dtype: KvCacheDtype = "auto"
    """The type of the KV cache, where auto means --dtype."""
    load_format: Literal["auto", "dummy"] = "auto"
    """With dummy, the weights are random, so MODEL may be a config.json or a preset."""
    tensor_parallel_size: Count | None = None
    """Devices in each replica. By default, the fastest by projection on a TPU, else 1."""
    data_parallel_size: Count | None = None
    """The number of replicas. By default, as many as fill a TPU host, else 1."""
    max_model_len: Count | None = None
    """The longest prompt plus answer. By default, the model's context, shortened to fit memory."""
    max_num_seqs: Count | None = None
    """The most sequences that each replica runs at once."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in one step."""
    max_prefill_beside_decodes: Count | None = None
    """The most prompt tokens in a step that also decodes."""
    block_size: Count | None = None
    """Tokens in one page of the KV cache."""
    kv_cache_memory_bytes: Bytes | None = None
    """The size of the KV cache on each device, within its free memory."""
    gpu_memory_utilization: Annotated[float, Flag(min=0, max=1, min_open=True)] | None = None
    """The share of each device's memory to use. By default all, or 0.3 for an LLM with devices."""
    typical_seq_len: Count = 4096
    """Gemma 4 and Qwen3.5 divide the cache among their kinds of layers to suit this length."""
    speculative_config: (
        Annotated[SpeculativeConfig, Flag(parse=parse_speculative_config, metavar="JSON")] | None
    ) = None
    """Draft tokens and verify several in one step, as with {"method": "ngram"} or
    {"model": "DRAFT_MODEL"}. Answers stay the same."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Whether a drawn token's logprobs come before penalties, temperature and cuts, or after."""
    max_logprobs: Annotated[int, Flag(min=0)] = DEFAULT_MAX_LOGPROBS
    """The most alternatives that a request may ask for beside each token."""
    enable_lora: bool = False
    """Serve LoRA adapters beside the base model."""
    max_loras: Count = 4
    """Adapters on the device at once, and so in one step."""
    max_lora_rank: Count = 16
    """The highest rank of an adapter. Each slot takes the memory for it."""
    tpu_kernels: Literal["auto", "pallas", "xla"] = "auto"
    """The TPU's attention kernel. With auto, it is pallas unless that fails its self-check."""
    # These four tune the Pallas kernel. Only a chip can show which values are best.
    tpu_kv_pages_per_block: Count | None = None
    """Pages that the Pallas kernel fetches at once. By default, 512 KiB, up to 1024 keys."""
    tpu_queries_per_block: Count | None = None
    """Queries in a block of the Pallas kernel, from 16 to 128. By default, set by head shape."""
    tpu_unroll: bool = False
    """Unroll the Pallas kernel's loops over heads and copies."""
    tpu_bounds_checks: bool = True
    """Have the chip check the Pallas kernel's copy bounds and semaphores."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions(PlanOptions):
    """Adds the options that matter only when the model really runs."""

    device: Device = "auto"
    """Where to compute. With auto, a TPU is preferred, then a GPU."""
    compile_cache: bool = True
    """Keep compiled programs in ~/.cache/slipstream, for later starts and other replicas."""
    cpu_kernels: CpuKernelVariant = "auto"
    """Which build of the C++ CPU kernels to use, or reference for plain XLA."""
    cpu_threads: Count | None = None
    """Threads of the CPU kernels. By default, one for each physical core."""


IN_PROCESS_MEMORY_SHARE = 0.3  # A trainer's weights, gradients and optimizer take the rest.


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
