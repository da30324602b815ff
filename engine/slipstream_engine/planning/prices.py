"""What each kind of work costs on a TPU, in seconds.

The shares of peak speed are assumptions that agree with timings which others have published, as
docs/benchmarking.md sets out. Only a measurement on a TPU may replace one.
"""

from dataclasses import dataclass

from slipstream_engine.planning.hardware import Chip
from slipstream_engine.planning.records import Matmul
from slipstream_engine.quantization import INT4_GROUPS

# The matmul shares also agree with the compiler's four estimates for a step of Gemma 2B. Norms and
# activations have no price of their own, because the compiler fuses them with the matmuls.
MATMUL_BANDWIDTH_SHARE, MATMUL_PEAK_SHARE = 0.85, 0.75
ATTENTION_BANDWIDTH_SHARE, ATTENTION_PEAK_SHARE = 0.6, 0.5
LOGITS_BANDWIDTH_SHARE = 0.4
LINK_SHARE = 0.8

# The least time of one iteration of the kernel's loop. This is the cost of one grid step in JAX's
# Pallas guide.
ATTENTION_ITERATION = 0.5e-6
ATTENTION_OVERHEAD = 1e-6  # Each sequence pays this in each layer.
ALL_REDUCE_LATENCY = 5e-6
# No timing supports these two. An iteration of XLA's attention is about twenty operations in
# sequence, at an assumed microsecond each. A scatter is assumed to take one iteration per row.
XLA_ITERATION = 20e-6
XLA_SCATTERED_ROW = ATTENTION_ITERATION
# Nor does any support those of experts, which assume the same microsecond. An iteration of the
# grouped matmul finds its expert and its rows, gathers them, starts a matmul and stores the result.
_SMALL_OPERATION = 1e-6
EXPERT_ITERATION = 5 * _SMALL_OPERATION
# So does each turn that inverts a Gated DeltaNet chunk's matrix, with a mask and two matmuls.
DELTA_NET_JOIN = 3 * _SMALL_OPERATION
# LoRA's loop counts its iterations and tests that count, even if it is zero. An iteration finds its
# rows and slots, makes a mask, starts two matmuls and stores the result.
LORA_LOOP, LORA_ITERATION = 2 * _SMALL_OPERATION, 5 * _SMALL_OPERATION
# Bytes a second at which a host lays out an adapter and uploads it. It is about what a CPU replica
# reaches, and no TPU's host has been timed.
ADAPTER_LOAD_RATE = 1e9
MATRIX_UNIT = 128  # A matmul with a shorter side takes as long as one with this.

# The compiler estimated Gemma 2B's MLP at 512 tokens as 9% slower in w8a8 than in int8. This many
# bytes moved for each matmul input reproduce that difference in our prices.
_ROTATION_BYTES = 30.3
_FLOAT32_PASSES = 6  # The matrix unit builds a float32 product from six of bfloat16.


def routing_overhead(per_token: int) -> float:
    """A layer takes two operations for each choice, and about sixteen around its two loops."""
    return (2 * per_token + 16) * _SMALL_OPERATION


@dataclass(frozen=True)
class Prices:
    chip: Chip
    efficiency: float = 1.0  # This multiplies every share, and leaves the fixed costs as they are.
    float32: bool = False

    def matmul(self, matmul: Matmul, rows: int) -> float:
        operations = 2 * rows * matmul.outputs * matmul.inputs
        peak = self.chip.int8_peak if matmul.recipe == "w8a8" else self._float_peak
        return max(
            self._moving(matmul.weight_bytes, MATMUL_BANDWIDTH_SHARE),
            operations / (peak * MATMUL_PEAK_SHARE * self.efficiency),
        )

    def beside_matmul(self, matmul: Matmul, rows: int) -> float:
        """The rotation and rounding of w8a8's inputs, or the widening of int4's weights."""
        if matmul.recipe == "w8a8":
            return self._moving(rows * matmul.inputs * _ROTATION_BYTES, MATMUL_BANDWIDTH_SHARE)
        if matmul.recipe in INT4_GROUPS:
            # Nothing has timed the widening, so we assume that it uses up all that int4 saves.
            as_int8 = matmul._replace(weight_bytes=matmul.outputs * (matmul.inputs + 4))
            return self.matmul(as_int8, rows) - self.matmul(matmul, rows)
        return 0.0

    def attention(self, moved_bytes: float, operations: float = 0, iterations: int = 0) -> float:
        return max(
            self._moving(moved_bytes, ATTENTION_BANDWIDTH_SHARE),
            operations / (self._float_peak * ATTENTION_PEAK_SHARE * self.efficiency),
            iterations * ATTENTION_ITERATION,
        )

    def gather(self, size: float) -> float:
        """Reading and writing `size` bytes of rows, at the speed of attention's pages."""
        return self._moving(2 * size, ATTENTION_BANDWIDTH_SHARE)

    def stream(self, size: float) -> float:
        """Reading or writing `size` bytes in order, at the speed of a matmul's weights."""
        return self._moving(size, MATMUL_BANDWIDTH_SHARE)

    def logits_pass(self, logits: int) -> float:
        return self._moving(4 * logits, LOGITS_BANDWIDTH_SHARE)

    def all_reduce(self, size: int, chips: int) -> float:
        """The time to all-reduce `size` bytes on each chip. No other work overlaps it."""
        if chips == 1:
            return 0.0
        sent = 2 * (chips - 1) / chips * size
        return ALL_REDUCE_LATENCY + sent / (self.chip.link * LINK_SHARE * self.efficiency)

    @property
    def _float_peak(self) -> float:
        return self.chip.bf16_peak / (_FLOAT32_PASSES if self.float32 else 1)

    def _moving(self, size: float, share: float) -> float:
        return size / (self.chip.bandwidth * share * self.efficiency)
