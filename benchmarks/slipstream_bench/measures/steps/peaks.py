"""How fast a device could be: on paper for a TPU, and by a probe for an x86 processor."""

import logging
import subprocess
import tempfile
from pathlib import Path

from slipstream_bench.results.records import Peaks
from slipstream_engine.contract import EngineInfo
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_PROBE = Path(__file__).with_name("probe.cc")


def peaks_of(info: EngineInfo, threads: int | None = None) -> Peaks | None:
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
        return Peaks(
            "measured", *map(float, subprocess.check_output([program, f"{threads}"]).split())
        )
