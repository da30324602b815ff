"""The roofline: a lower bound on a step's time, from a device's peak bandwidth and arithmetic."""

import logging
import math
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slipstream_bench.results.records import Peaks, Step, StepShape
from slipstream_engine.contract import EngineInfo, Limits
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.config import EXPERT_ROLES, LOOKED_UP, Attention, ModelConfig, role_of
from slipstream_engine.planning.expert_load import share_read
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_PROBE = Path(__file__).with_name("probe.cc")
_MXFP4_BITS = 4.25


def peaks_of(info: EngineInfo, threads: int | None = None) -> Peaks | None:
    """Returns a TPU's published peaks, or measures those of an x86 processor."""
    for chip in CHIPS.values():
        if chip.device_kind == info.device:
            return Peaks("published", chip.bandwidth, chip.bf16_peak, chip.int8_peak)
    cause = f"the peaks of {info.device} are not known"
    if info.platform == "cpu" and "avx2" in host.processor_flags():
        try:
            return _probe(threads or host.usable_cores())
        except (SetupError, subprocess.CalledProcessError, OSError) as error:
            cause = f"the probe failed ({first_line(error)})"
    log.warning("there is no roofline, since %s; give them with --peaks", cause)
    return None


def _probe(threads: int) -> Peaks:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/probe"
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread", str(_PROBE), "-o", program]
        subprocess.run([*host.find_compiler(), *flags], check=True, capture_output=True)
        figures = subprocess.check_output([program, str(threads)]).split()
    return Peaks("measured", *map(float, figures))


def timed_step(
    shape: StepShape,
    seconds: Sequence[float],
    memory: float | None = None,
    compute: float | None = None,
) -> Step:
    return Step(
        shape=shape,
        median_ms=1000 * statistics.median(seconds),
        min_ms=1000 * min(seconds),
        max_ms=1000 * max(seconds),
        memory_ms=memory and 1000 * memory,
        compute_ms=compute and 1000 * compute,
    )


@dataclass(frozen=True)
class Roofline:
    config: ModelConfig
    info: EngineInfo
    limits: Limits
    peaks: Peaks | None

    def step(self, shape: StepShape, seconds: Sequence[float]) -> Step:
        return timed_step(shape, seconds, *(self.bounds(shape, self.peaks) if self.peaks else ()))

    def bounds(self, shape: StepShape, peaks: Peaks) -> tuple[float, float]:
        """Returns the seconds to read the weights and the visible cache once, and to multiply.

        Of the experts, it counts as many as uniform routing would choose.
        """
        config, info = self.config, self.info
        matrices = {name: math.prod(x) for name, x in config.tensors().items() if len(x) == 2}
        in_layers = sum(size for name, size in matrices.items() if name not in (*LOOKED_UP, "head"))
        head, read, multiplied = matrices["embedding"], float(in_layers), float(in_layers)
        stored = float(sum(matrices.values()))
        if experts := config.experts:
            size = sum(x for name, x in matrices.items() if role_of(name) in EXPERT_ROLES)
            tokens = shape.sequences * shape.tokens
            # The other matrices of a checkpoint in MXFP4 take more bits than its experts.
            other_bits = 16 if info.quantization == "none" else 8
            share = _MXFP4_BITS / other_bits if "mxfp4" in config.stored_recipes.values() else 1
            stored -= size * (1 - share)
            read -= size * (1 - share * share_read(experts.count, experts.per_token, tokens))
            multiplied -= size * (1 - experts.per_token / experts.count)
        # An embedding table that is not tied to the head is only indexed, so it is not counted.
        weights = info.weight_bytes * (read + head) / stored
        cache, attention = self._of_a_sequence(shape)

        matmuls = 2 * shape.sequences * (shape.tokens * multiplied + head)
        # The CPU's kernels multiply integers in every quantized recipe.
        on_cpu_kernels = info.platform == "cpu" and info.kernels != "reference"
        integers = info.quantization == "w8a8" or (on_cpu_kernels and info.quantization != "none")
        peak = peaks.int8_operations if integers else peaks.float_operations
        return (
            (weights + shape.sequences * cache) / peaks.memory_bytes / info.chips,
            (matmuls / peak + shape.sequences * attention / peaks.float_operations) / info.chips,
        )

    def _of_a_sequence(self, shape: StepShape) -> tuple[float, int]:
        """The bytes of cache that all layers move, and their operations outside the matmuls."""
        config, limits, end = self.config, self.limits, shape.context + shape.tokens

        def token_size(layer: Attention) -> int:
            return max(layer.kv_heads, self.info.chips) * layer.head_size

        state_bytes = operations = keys = 0
        if delta_net := config.delta_net:
            layers = config.layers - len(config.softmax_attention)
            matrix = layers * delta_net.value_width * delta_net.key_size
            state_bytes = 4 * (matrix + layers * (delta_net.taps - 1) * delta_net.channels)
            operations = 2 * 3 * shape.tokens * matrix  # A token's key, its update and its query.
        for layer, count in config.attention_kinds.items():
            window = layer.window or end
            keys += count * token_size(layer) * min(end, window + shape.tokens - 1)
            pairs = sum(min(at + 1, window) for at in range(shape.context, end))
            operations += 2 * 2 * count * pairs * config.heads * layer.head_size
        # The pages' bytes are shared out by size, which allows for their type, scales and padding.
        held = sum(
            getattr(limits.pools, pool) * limits.page_size * token_size(layer)
            for pool, layer in cache_layout(config, limits.windows).arrays
            if isinstance(layer, Attention)
        )
        page_bytes = self.info.cache_bytes - limits.pools.states * state_bytes
        # A state is written whole, and is read unless the sequence is new.
        return keys * page_bytes / held + state_bytes * (1 + (shape.context > 0)), operations
