"""The TPU hosts and slices that can be planned for without having one."""

from dataclasses import dataclass

from slipstream_engine.errors import SetupError
from slipstream_engine.planning.records import TargetMachine


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One chip's peak speeds, from its specification."""

    device_kind: str  # As JAX names it.
    bandwidth: float  # Bytes a second, of HBM.
    bf16_peak: float  # Operations a second.
    int8_peak: float
    link: float  # Bytes a second, of one ICI link in one direction.


CHIPS = {
    "v5e": Chip(
        device_kind="TPU v5 lite",
        bandwidth=819e9,
        bf16_peak=197e12,
        int8_peak=393e12,
        link=45e9,
    ),
    "v6e": Chip(
        device_kind="TPU v6 lite",
        bandwidth=1638e9,
        bf16_peak=918e12,
        int8_peak=1836e12,
        link=90e9,
    ),
}


@dataclass(frozen=True)
class Hardware:
    generation: str
    chips: int
    memory_bytes: int  # Each chip's HBM, minus what the runtime reserves.

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips}"

    @property
    def hosts(self) -> int:
        """Up to eight chips share a host, and a larger slice has four on each."""
        return self.chips // 4 if self.chips > 8 else 1

    @property
    def topology(self) -> str:
        return _TOPOLOGIES[self.chips]

    @property
    def machine(self) -> TargetMachine:
        return TargetMachine("tpu", self.chips, self.memory_bytes, self.hosts, self.generation)


# The sizes and shapes of the groups of chips that a process can be pinned to. Four of eight form a
# line, as in vLLM's TPU back end. JAX's launcher uses a square, but says that it fails on v5e.
CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "1,4,1"}
_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8"}


# The limits that the TPU compiler enforces, rounded down.
MEMORY_BYTES = {"v5e": int(15.75 * 2**30), "v6e": int(31.24 * 2**30)}

HARDWARE = tuple(
    Hardware(generation, chips, memory)
    for generation, memory in MEMORY_BYTES.items()
    for chips in _TOPOLOGIES
    if chips <= 8 or generation == "v5e"
)


def needs_a_flag(replicas: int, size: int) -> bool:
    """Sources disagree on how to pin four chips of eight, so that layout needs an explicit flag."""
    return replicas > 1 and size == 4


def find_hardware(name: str) -> Hardware:
    wanted = name.strip().lower().replace("v5litepod", "v5e")  # Google Cloud's name for it.
    known = {hardware.name: hardware for hardware in HARDWARE}
    if wanted not in known:
        raise SetupError(f"--hardware {name!r} is not one of {', '.join(known)}")
    return known[wanted]
