"""Facts about this machine, found without JAX."""

import contextlib
import ctypes
import hashlib
import importlib.util
import math
import os
import platform
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from slipstream_engine.errors import SetupError
from slipstream_engine.options import Device

_GOOGLE_PCI_VENDOR = "0x1ae0"
# Slipstream targets v5e, but detects every generation so that no chip is silently ignored.
_TPU_PCI_DEVICES = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_PCI = Path("/sys/bus/pci/devices")
_CHIP_FILE = re.compile(r"/dev/(vfio/|accel)\d+")
_M_ARENA_MAX = -8  # As in malloc.h.
_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")

HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
TURN_ON_HUGE_PAGES = f"echo always | sudo tee {HUGE_PAGES}"


class TpuChip(NamedTuple):
    number: int  # As TPU_VISIBLE_CHIPS names it.
    cpus: frozenset[int]  # The CPUs of its NUMA node. Empty if unknown.


def tpu_generations(pci: Path | None = None) -> list[str]:
    """The generation of each chip."""
    return list(_tpu_devices(pci).values())


def tpu_chip_count(pci: Path | None = None) -> int:
    return len(tpu_generations(pci))


def tpu_chips() -> list[TpuChip]:
    """The chips in PCI order, in which neighbours are wired to one another.

    libtpu numbers chips by their nodes in /dev/vfio, which the kernel hands out in any order.
    """
    devices, count = list(_tpu_devices()), tpu_chip_count()
    nodes = [(device / "iommu_group").resolve().name for device in devices]
    numbers = list(range(count))
    if len(set(nodes)) == count and all(map(str.isdecimal, nodes)):
        numbers = [sorted(nodes, key=int).index(node) for node in nodes]
    near = dict(enumerate(_cpu_list(_read(device / "local_cpulist")) for device in devices))
    return [TpuChip(number, near.get(at, frozenset())) for at, number in enumerate(numbers)]


def holds_tpu(open_files: Path = Path("/proc/self/fd")) -> bool:
    """Whether this process has opened a chip, which no other process can then open."""
    return any(_CHIP_FILE.fullmatch(os.path.realpath(link)) for link in open_files.glob("*"))


def lacks_huge_pages(setting: Path | None = None) -> bool:
    """Whether transparent huge pages are off. JAX says that v5e and later start and stop much
    faster with them. A sandbox hides the setting, which then counts as on."""
    found = _read(setting or Path(HUGE_PAGES))
    return bool(found) and "[always]" not in found


def gpu_count() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def choose_platform(device: Device) -> str:
    has_tpu = tpu_chip_count() > 0
    has_cuda = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if device == "auto":
        device = "tpu" if has_tpu else "gpu" if gpu_count() and has_cuda else "cpu"
    if device == "tpu" and not has_tpu:
        raise SetupError("--device tpu: this machine has no TPU chip")
    if device == "tpu" and not importlib.util.find_spec("libtpu"):
        raise SetupError(
            "this machine has TPU chips but libtpu is not installed: "
            "install the `tpu` extra, or pass --device cpu"
        )
    if device == "gpu" and not has_cuda:
        raise SetupError("--device gpu: JAX's CUDA plugin is missing; install the `cuda` extra")
    return device


def processor_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def processor_flags() -> frozenset[str]:
    return frozenset((_cpuinfo("flags") or _cpuinfo("Features")).split())


def physical_cores() -> list[frozenset[int]]:
    """The CPUs that this process may run on, grouped by the core that they are threads of."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), set()).add(cpu)
    return list(map(frozenset, cores.values()))


def usable_cores() -> int:
    """Physical cores within this process's affinity and its container's quota.

    Kernel threads spin, so one too many costs far more than one too few.
    """
    cores = len(physical_cores()) or psutil.cpu_count(logical=False) or 1
    quota, _, period = _read(_CGROUP / "cpu.max").partition(" ")
    if quota.isdigit():
        cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    limit = _read(_CGROUP / "memory.max")
    if limit.isdigit():
        available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def total_memory() -> int:
    total, limit = psutil.virtual_memory().total, _read(_CGROUP / "memory.max")
    return min(total, int(limit)) if limit.isdigit() else total


def trim_heap() -> None:
    """Returns freed memory to the system. After compiling, glibc can hold hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def use_one_heap() -> None:
    """Has later threads share glibc's main heap, which is the only one that it trims in full."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)


def cache_folder(name: str) -> Path:
    """A folder for compiled code. It is private to the user, and specific to the processor
    because home folders get shared between machines."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipstream"
    processor = " ".join([platform.machine(), processor_name(), *sorted(processor_flags())])
    folder = root / hashlib.sha256(processor.encode()).hexdigest()[:12] / name
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Anyone who can write here could make this process run their code.
    if (found := root.stat()).st_uid != os.geteuid():
        raise PermissionError(f"{root} belongs to another user")
    if found.st_mode & 0o077:
        root.chmod(0o700)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find_compiler(environ: Mapping[str, str] = os.environ) -> list[str]:
    try:
        chosen = shlex.split(environ.get("CXX", ""))
    except ValueError:
        raise SetupError("CXX has a quote that is not closed; mend CXX, or unset it") from None
    for name, *arguments in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(name, path=environ.get("PATH")):
            return [found, *arguments]
    cause = (
        f"CXX names {chosen[0]}, which does not exist" if chosen else "no C++ compiler was found"
    )
    raise SetupError(
        f"{cause}; install one (`sudo apt install g++` on Debian or Ubuntu) or point CXX at one"
    )


def _tpu_devices(pci: Path | None = None) -> dict[Path, str]:
    """Each chip's folder and generation, by address."""
    ours = sorted(x for x in (pci or _PCI).glob("*") if _read(x / "vendor") == _GOOGLE_PCI_VENDOR)
    return {x: name for x in ours if (name := _TPU_PCI_DEVICES.get(_read(x / "device")))}


def _cpu_list(text: str) -> frozenset[int]:
    """Reads the kernel's notation, such as 0-55,112-167."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(x for first, last in ranges for x in range(int(first), int(last or first) + 1))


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
