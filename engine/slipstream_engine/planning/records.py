"""What planning finds. Plain data, and no JAX. Bytes are always those of one device."""

from dataclasses import dataclass

from slipstream_engine.contract import Limits


@dataclass(frozen=True)
class Machine:
    platform: str
    chips: int  # Of all its hosts.
    free_bytes: int  # On each.
    hosts: int = 1


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    limits: Limits
    weight_bytes: int
    cache_bytes: int
    counts_bytes: int  # What each slot's penalties count.
    scratch_bytes: int  # For the hungriest program.
    code_bytes: int  # For all programs.
    output_bytes: int  # For the inputs and results of the two steps that are in flight.
    notice: str | None  # Why the context is shorter than the model's, if it is.

    @property
    def total_bytes(self) -> int:
        working = self.scratch_bytes + self.code_bytes + self.output_bytes
        return self.weight_bytes + self.cache_bytes + self.counts_bytes + working


@dataclass(frozen=True, kw_only=True)
class Layout:
    replicas: int
    tensor_parallel_size: int
    reason: str
    memory: MemoryPlan

    def __str__(self) -> str:
        return f"{self.shape(self.replicas, self.tensor_parallel_size)} ({self.reason})"

    @staticmethod
    def shape(replicas: int, size: int) -> str:
        return f"{replicas} replica{'s' * (replicas > 1)} x tensor parallelism {size}"


@dataclass(frozen=True, kw_only=True)
class CompiledProgram:
    """The TPU compiler's account of one program."""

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
    faults: tuple[str, ...]  # Those of the programs too. Empty means that the plan holds.
