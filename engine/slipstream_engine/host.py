"""Facts about this machine, found without JAX."""

import contextlib
import hashlib
import math
import os
import platform
from pathlib import Path

import psutil

_GOOGLE_PCI_VENDOR = "0x1ae0"
# v3, v4, v5p, v5e, v6e and 7x. We build for v5e, but no chip should be passed over in silence.
_TPU_PCI_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def tpu_chip_count(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    return sum(
        _read(device / "vendor") == _GOOGLE_PCI_VENDOR
        and _read(device / "device") in _TPU_PCI_DEVICES
        for device in pci.glob("*")
    )


def processor_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def processor_flags() -> frozenset[str]:
    return frozenset((_cpuinfo("flags") or _cpuinfo("Features")).split())


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores within this process's affinity and its container's quota.

    Kernel threads spin, so one too many costs far more than one too few.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota, _, period = _read(cgroup / "cpu.max").partition(" ")
    if quota.isdigit():
        cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    available = psutil.virtual_memory().available
    limit = _read(cgroup / "memory.max")
    if limit.isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def cache_folder(name: str) -> Path:
    """A folder for compiled code. It is private to the user, and specific to the processor
    because home folders get shared between machines."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipstream"
    processor = " ".join([platform.machine(), processor_name(), *sorted(processor_flags())])
    folder = root / hashlib.sha256(processor.encode()).hexdigest()[:12] / name
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cpuinfo(field: str) -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        name, _, value = line.partition(":")
        if name.strip() == field:
            return value.strip()
    return ""


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
