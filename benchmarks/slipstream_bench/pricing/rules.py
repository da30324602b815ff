"""What work costs. The constants are cautious assumptions: only a measurement on a TPU may replace
one."""

from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import Chip

BANDWIDTH_SHARE = 0.6
PEAK_SHARE = 0.5
ELEMENTWISE_PER_CYCLE = 4096
ATTENTION_OVERHEAD = 1e-6  # For each sequence in each layer.
ALL_REDUCE_LATENCY = 10e-6
ALL_REDUCE_LINKS = 2

PARTS = (
    "matmuls",
    "prefetches",
    "attention",
    "attention overhead",
    "all-reduces",
    "logits",
    "sampling",
    "other",
)


class Work(NamedTuple):
    hbm_bytes: float = 0
    bf16_operations: float = 0  # These two are the matrix unit's.
    int8_operations: float = 0
    elementwise: float = 0


class Cost(NamedTuple):
    """Seconds, in two parts so that a projection can ask what lower efficiencies would do."""

    fixed: float = 0.0
    assumed: float = 0.0  # At BANDWIDTH_SHARE and PEAK_SHARE.

    def plus(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(self.fixed + times * other.fixed, self.assumed + times * other.assumed)

    def seconds(self, efficiency: float) -> float:
        return self.fixed + self.assumed / efficiency


@dataclass(frozen=True)
class Rules:
    chip: Chip
    clock: float
    chips: int  # Of one replica.

    @classmethod
    def for_chips(cls, chip: Chip, count: int) -> "Rules":
        if chip.clock is None:
            raise SetupError(
                f"a step on a {chip.device_kind} has no price: the compiler's estimates are in "
                "cycles, and this chip's clock is not known; choose a v5e host"
            )
        return cls(chip, chip.clock, count)

    def estimated(self, cycles: int, work: Work) -> Cost:
        return Cost(fixed=max(cycles / self.clock, self._moving(work), self._computing(work)))

    def unestimated(self, work: Work) -> Cost:
        moving, computing = self._moving(work), self._computing(work)
        return Cost(assumed=max(moving / BANDWIDTH_SHARE, computing / PEAK_SHARE))

    def all_reduce(self, size: int) -> Cost:
        sent = 2 * (self.chips - 1) / self.chips * size
        return Cost(fixed=ALL_REDUCE_LATENCY + sent / (ALL_REDUCE_LINKS * self.chip.link))

    def _moving(self, work: Work) -> float:
        return work.hbm_bytes / self.chip.bandwidth

    def _computing(self, work: Work) -> float:
        """The matrix unit and the vector unit run side by side."""
        chip = self.chip
        matrix = work.bf16_operations / chip.bf16_peak + work.int8_operations / chip.int8_peak
        return max(matrix, work.elementwise / (ELEMENTWISE_PER_CYCLE * self.clock))
