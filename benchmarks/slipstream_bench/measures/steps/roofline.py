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
from slipstream_engine.models.config import EXPERT_ROLES, OUTSIDE_LAYERS, ModelConfig, role_of
from slipstream_engine.planning.expert_load import share_read
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_PROBE = Path(__file__).with_name("probe.cc")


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
        """Returns the seconds to read the weights and the visible KV once, and to multiply.

        Of the experts, it counts as many as uniform routing would choose.
        """
        config, info, end = self.config, self.info, shape.context + shape.tokens
        matrices = {name: math.prod(x) for name, x in config.tensors().items() if len(x) == 2}
        in_layers = sum(size for name, size in matrices.items() if name not in OUTSIDE_LAYERS)
        head, read, multiplied = matrices["embedding"], float(in_layers), float(in_layers)
        if experts := config.experts:
            size = sum(x for name, x in matrices.items() if role_of(name) in EXPERT_ROLES)
            tokens = shape.sequences * shape.tokens
            read -= size * (1 - share_read(experts.count, experts.per_token, tokens))
            multiplied -= size * (1 - experts.per_token / experts.count)
        # An embedding table that is not tied to the head is only indexed, so it is not counted.
        weights = info.weight_bytes * (read + head) / sum(matrices.values())
        entry = info.cache_bytes / (self.limits.page_count * self.limits.page_size * config.layers)
        windows = [layer.window or end for layer in config.softmax_attention]
        keys = sum(min(end, window + shape.tokens - 1) for window in windows)
        pairs = sum(min(at + 1, x) for x in windows for at in range(shape.context, end))

        matmuls = 2 * shape.sequences * (shape.tokens * multiplied + head)
        attention = (
            2 * 2 * shape.sequences * pairs * config.heads * config.first_attention.head_size
        )
        # The CPU's kernels multiply integers in every quantized recipe.
        on_cpu_kernels = info.platform == "cpu" and info.kernels != "reference"
        integers = info.quantization == "w8a8" or (on_cpu_kernels and info.quantization != "none")
        peak = peaks.int8_operations if integers else peaks.float_operations
        return (
            (weights + shape.sequences * keys * entry) / peaks.memory_bytes / info.chips,
            (matmuls / peak + attention / peaks.float_operations) / info.chips,
        )
