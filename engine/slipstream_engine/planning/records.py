"""The results of planning, as plain data without JAX. Bytes are always those of one device."""

from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.contract import CacheCounts, Limits
from slipstream_engine.kernels.reference_blocking import XlaBlocking
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.kernels.tpu.blocking import Blocking
from slipstream_engine.planning.expert_load import ExpertShare
from slipstream_engine.quantization import Recipe


@dataclass(frozen=True)
class TargetMachine:
    platform: str
    chips: int  # The total over all hosts.
    free_bytes: int  # On each chip.
    hosts: int = 1
    generation: str | None = None  # Set only for a TPU that the cost model can price.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    limits: Limits
    weight_bytes: int
    cache_bytes: int
    counts_bytes: int  # Each slot's token counts, for penalties.
    scratch_bytes: int  # For the program that needs the most.
    code_bytes: int  # For all programs.
    output_bytes: int  # For the inputs and results of the two steps that are in flight.
    notice: str | None  # Why the context is shorter than the model's, if it is.
    draft_bytes: int = 0  # All that a draft model adds, with its own cache of as many pages.
    adapter_bytes: int = 0  # The slots of LoRA adapters.

    @property
    def total_bytes(self) -> int:
        working = self.scratch_bytes + self.code_bytes + self.output_bytes + self.draft_bytes
        held = self.weight_bytes + self.adapter_bytes + self.cache_bytes + self.counts_bytes
        return held + working


class CacheDivision(NamedTuple):
    """What the layers keep. A layer that reads an earlier one's cache is of none of the kinds."""

    full_layers: int
    window_layers: int
    state_layers: int
    pool_bytes: CacheCounts


@dataclass(frozen=True, kw_only=True)
class Layout:
    replicas: int
    tensor_parallel_size: int
    reason: str
    memory: MemoryPlan
    cache: CacheDivision
    experts: ExpertShare | None = None
    kv_head_copies: int = 1  # Where chips outnumber KV heads, so many hold each head's cache.

    def __str__(self) -> str:
        return f"{self.shape(self.replicas, self.tensor_parallel_size)} ({self.reason})"

    @staticmethod
    def shape(replicas: int, size: int) -> str:
        return f"{replicas} replica{'s' * (replicas > 1)} x tensor parallelism {size}"


@dataclass(frozen=True, kw_only=True)
class LayoutSpeed:
    """The projected speed of all replicas together on `lengths.CHAT`, at their largest batch."""

    replicas: int
    tensor_parallel_size: int
    max_model_len: int
    sequences: int
    output_throughput: float
    step_ms: float
    doubts: dict[str, str]  # The prices that no published timing supports.


class Matmul(NamedTuple):
    outputs: int
    inputs: int
    weight_bytes: int  # With its scales.
    recipe: Recipe


class ExpertWork(NamedTuple):
    share: ExpertShare
    # The matmuls of one expert on one chip, and how many layers have each.
    gate_up: dict[Matmul, int]
    down: dict[Matmul, int]


class AttentionWork(NamedTuple):
    """Layers with the same heads and window. Whether a layer's keys are its values, or are an
    earlier layer's, changes only its matmuls: the kernels write and read both all the same."""

    layers: int
    window: int | None
    has_window_table: bool  # Positions then count from the window's first page.
    page_bytes: int  # In one layer.
    blockings: dict[int, Blocking | XlaBlocking]  # For each `forward` bucket.


class LoraWork(NamedTuple):
    slots: int
    rank: int  # As the slots are stored.
    matrices: dict[tuple[int, tuple[int, ...]], int]  # How many have these inputs and parts.
    layer_bytes: tuple[int, ...]  # Of one slot.


class DeltaNetWork(NamedTuple):
    layers: int
    shape: DeltaNet  # Of one chip.
    max_spans: int
    pallas: bool


@dataclass(frozen=True, kw_only=True)
class ChipWork:
    """What one chip of a replica computes in a step, whatever the step's size."""

    chips: int  # Of the replica.
    width: int
    vocab_size: int
    activation_bytes: int
    matmuls: dict[Matmul, int]  # How many of each there are in `forward`, outside the experts.
    experts: ExpertWork | None = None
    head: Matmul
    all_reduces: dict[int, int]  # How many in `forward` sum [tokens, width], for each width.
    attention: tuple[AttentionWork, ...]
    delta_net: DeltaNetWork | None = None
    lora: LoraWork | None = None
    copy_bytes: int  # What a copy of a page reads, in all layers.
    token_buckets: tuple[int, ...]
    sample_buckets: tuple[int, ...]
    processor_buckets: tuple[int, ...]
    # What the host passes to the largest `forward`.
    weight_arrays: int
    cache_arrays: int
    upload_bytes: int


@dataclass(frozen=True, kw_only=True)
class CompiledProgram:
    """What the TPU compiler reports about one program."""

    kind: str
    size: int
    argument_bytes: int
    code_bytes: int
    scratch_bytes: int
    output_bytes: int  # Without the cache.
    all_reduces: int
    faults: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Proof:
    compiler: str
    programs: tuple[CompiledProgram, ...]
    # Weights, cache, counts, all code, the largest scratch and two steps' outputs.
    total_bytes: int
    faults: tuple[str, ...]  # Includes the programs' faults. Empty if the plan holds.


class Plan(NamedTuple):
    layout: Layout
    proof: Proof | None
    speeds: tuple[LayoutSpeed, ...]  # For that layout, and for the others that fit.
