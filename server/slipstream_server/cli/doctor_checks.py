"""What `slipstream doctor` checks. It reads files and package metadata, and loads nothing."""

import contextlib
import dataclasses
import importlib.metadata
import os
import re
import resource
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host

_GIB = 2**30
_LOCK_FILE = "/tmp/libtpu_lockfile"
_INSTALL_LIBTPU = "In the checkout, run `make serve` or `pip install '.[tpu]'`."


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    fact: str
    remedy: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class System:
    """Everything that the checks read from the machine, so that a test can fake it."""

    root: Path
    environ: Mapping[str, str]
    python: tuple[int, int, int]
    locked_memory: int
    package_folders: list[str]
    may_write: Callable[[Path], bool]
    free_bytes: Callable[[Path], int]

    @classmethod
    def current(cls) -> "System":
        return cls(
            root=Path("/"),
            environ={"HOME": os.path.expanduser("~"), **os.environ},
            python=sys.version_info[:3],
            locked_memory=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
            package_folders=sys.path,
            may_write=lambda path: os.access(path, os.R_OK | os.W_OK),
            free_bytes=lambda path: shutil.disk_usage(path).free,
        )

    def at(self, path: str) -> Path:
        return self.root / os.path.abspath(path).lstrip("/")

    def nearest(self, path: str) -> Path:
        """The path if it exists, else the folder in which it would be made."""
        return next(filter(os.path.exists, [self.at(path), *self.at(path).parents]))

    def setting(self, name: str, default: str) -> str:
        return os.path.expanduser(self.environ.get(name) or default)

    def package(self, name: str) -> importlib.metadata.Distribution | None:
        return next(
            iter(importlib.metadata.distributions(name=name, path=self.package_folders)), None
        )


def examine(system: System) -> dict[str, Finding]:
    chips = host.tpu_chip_count(system.at("/sys/bus/pci/devices"))
    count = f"{chips} on the PCI bus" if chips else "none, so the other TPU checks are skipped"
    findings = {"TPU chips": Finding("ok", count)}
    if chips:
        findings |= {
            "Device access": _device_access(system, chips),
            "Chip holders": _chip_holders(system),
            "Locked memory": _locked_memory(system),
            "Huge pages": _huge_pages(system),
            "libtpu": _libtpu(system),
            "libtpu's logs": _log_folder(system),
            "libtpu's lock": _lock_file(system),
        }
    return findings | {
        "Python": _python(system),
        "C++ compiler": _compiler(system, needed=not chips),
        "Free disk": _free_disk(system),
        "Hub token": _hub_token(system),
    }


def _chip_nodes(system: System) -> list[str]:
    """v5e and later are opened through VFIO, older chips through a driver of their own."""
    nodes = [*system.root.glob("dev/vfio/[0-9]*"), *system.root.glob("dev/accel[0-9]*")]
    return sorted(f"/{node.relative_to(system.root)}" for node in nodes)


def _device_access(system: System, chips: int) -> Finding:
    nodes = _chip_nodes(system)
    if len(nodes) < chips:
        return Finding(
            "fail",
            f"only {len(nodes)} of the {chips} chips have a node in /dev/vfio"
            if nodes
            else "no chip has a node in /dev/vfio",
            "Create the VM with a TPU image (v2-alpha-tpuv5-lite for v5e). "
            "In a container, pass /dev/vfio through.",
        )
    if system.at("/dev/vfio/vfio").exists():
        nodes.append("/dev/vfio/vfio")
    if closed := [node for node in nodes if not system.may_write(system.at(node))]:
        return Finding(
            "fail",
            f"this user cannot open {', '.join(closed)}",
            f"Until the next boot: sudo chown $USER {' '.join(closed)}",
        )
    return Finding("ok", f"this user can open all {len(nodes)} nodes")


def _holders(system: System, paths: list[str]) -> tuple[list[str], bool]:
    """The processes that have one of the paths open, and whether any process was hidden."""
    holders, hidden = [], False
    for process in sorted(system.root.glob("proc/[0-9]*"), key=lambda path: int(path.name)):
        try:
            opened = set()
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    opened.add(os.readlink(descriptor))
            if opened.intersection(paths):
                # Show only the process's name, since its command line may hold a key.
                name = (process / "comm").read_text(errors="replace").strip()
                holders.append(f"{process.name} ({name})")
        except PermissionError:
            hidden = True
        except OSError:  # The process has just ended.
            continue
    return holders, hidden


def _chip_holders(system: System) -> Finding:
    holders, hidden = _holders(system, _chip_nodes(system))
    if holders:
        return Finding(
            "warn",
            f"held by process {', '.join(holders)}",
            "A chip has one owner. Before starting another server, end these, "
            "or run `sudo systemctl stop slipstream` if they are the service.",
        )
    if hidden:
        return Finding(
            "ok",
            "none among this user's processes",
            "To see other users' too: sudo fuser -v /dev/vfio/*",
        )
    return Finding("ok", "none")


def _locked_memory(system: System) -> Finding:
    if system.locked_memory == resource.RLIM_INFINITY:
        return Finding("ok", "unlimited")
    return Finding(
        "warn",
        f"limited to {system.locked_memory // 1024:,} KiB, and libtpu pins gigabytes",
        "In this shell: sudo prlimit --pid $$ --memlock=unlimited. "
        "In a systemd unit: LimitMEMLOCK=infinity",
    )


def _huge_pages(system: System) -> Finding:
    if host.lacks_huge_pages(setting := system.at(host.HUGE_PAGES)):
        return Finding(
            "warn",
            "transparent huge pages are off, so the TPU may be slow to start and stop",
            f"Until the next boot, and on the host of a container: {host.TURN_ON_HUGE_PAGES}",
        )
    return Finding("ok", "on" if setting.exists() else "this kernel does not show the setting")


def _libtpu(system: System) -> Finding:
    jax, libtpu = system.package("jax"), system.package("libtpu")
    if not jax or not libtpu:
        return Finding("fail", f"{'libtpu' if jax else 'JAX'} is not installed", _INSTALL_LIBTPU)
    wanted = re.search(r"^libtpu ?==([\d.]*\d)", "\n".join(jax.requires or []), re.MULTILINE)
    if wanted and not f"{libtpu.version}.".startswith(f"{wanted[1]}."):
        return Finding(
            "fail",
            f"{libtpu.version}, but JAX {jax.version} is built for {wanted[1]}",
            f"Run: pip install 'jax[tpu]=={jax.version}'",
        )
    return Finding("ok", f"{libtpu.version}, with JAX {jax.version}")


def _log_folder(system: System) -> Finding:
    folder = system.setting("TPU_LOG_DIR", "/tmp/tpu_logs")
    if folder == "disabled":
        return Finding("ok", "turned off by TPU_LOG_DIR")
    nearest = system.nearest(folder)
    if nearest.is_dir() and system.may_write(nearest):
        return Finding("ok", folder)
    return Finding(
        "fail", f"this user cannot write in {folder}", "Set TPU_LOG_DIR to a folder of your own."
    )


def _lock_file(system: System) -> Finding:
    if not system.at(_LOCK_FILE).exists():
        return Finding("ok", "free")
    if holders := _holders(system, [_LOCK_FILE])[0]:
        return Finding(
            "warn",
            f"held by process {', '.join(holders)}",
            "End that process before starting another server.",
        )
    remedy = f"If nothing is using libtpu: sudo rm {_LOCK_FILE}"
    if system.may_write(system.at(_LOCK_FILE)):
        return Finding("warn", f"{_LOCK_FILE} was left behind", remedy)
    return Finding("fail", f"{_LOCK_FILE} belongs to another user", remedy)


def _python(system: System) -> Finding:
    version = ".".join(map(str, system.python))
    if system.python >= (3, 11):
        return Finding("ok", version)
    return Finding("fail", f"{version} is older than 3.11", "`make serve` brings a newer one.")


def _compiler(system: System, *, needed: bool) -> Finding:
    try:
        return Finding("ok", host.find_compiler(system.environ)[0])
    except SetupError as error:
        cause, _, remedy = str(error).partition("; ")
    if not needed:
        return Finding("ok", f"{cause}; only --device cpu needs one")
    remedy = f"{remedy[:1].upper()}{remedy[1:]}."
    return Finding("warn", f"{cause}, so the CPU will be many times slower", remedy)


def _hub_home(system: System) -> str:
    cache = system.setting("XDG_CACHE_HOME", f"{system.environ['HOME']}/.cache")
    return system.setting("HF_HOME", f"{cache}/huggingface")


def _free_disk(system: System) -> Finding:
    folder = system.setting("HF_HUB_CACHE", f"{_hub_home(system)}/hub")
    nearest = system.nearest(folder)
    if not system.may_write(nearest):
        return Finding(
            "warn",
            f"this user cannot download models to {folder}",
            "Set HF_HUB_CACHE to a folder of your own.",
        )
    free = system.free_bytes(nearest)
    fact = f"{free / _GIB:.1f} GiB for models in {folder}"
    if free >= 20 * _GIB:
        return Finding("ok", fact)
    return Finding(
        "warn" if free >= _GIB else "fail",
        fact,
        "A download takes 2 GB for each billion parameters. "
        "Make room, or set HF_HUB_CACHE to a folder on a larger disk.",
    )


def _hub_token(system: System) -> Finding:
    """Finds the token as the hub's client would. Its own function might use the network."""
    remedy = "Set HF_TOKEN, or run `hf auth login`."
    source, token = "HF_TOKEN", system.environ.get("HF_TOKEN", "").strip()
    if not token:
        source = system.setting("HF_TOKEN_PATH", f"{_hub_home(system)}/token")
        try:
            token = system.at(source).read_text("utf-8", errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            return Finding("warn", f"cannot read {source}: {error.strerror}", remedy)
    if not token:
        return Finding("ok", "none; only gated and private models need one", remedy)
    if not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        fault = "a byte-order mark, a quote, a space or another stray character"
        return Finding("warn", f"the one in {source} has {fault}", remedy)
    return Finding("ok", f"found in {source}, and not tried on the hub")
