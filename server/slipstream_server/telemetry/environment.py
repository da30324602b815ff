"""Describes the code and the machine that a process runs on, without identifying their owner."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path

import msgspec
import psutil

from slipstream_engine.planning.hardware import MEMORY_BYTES
from slipstream_engine.platform import host

CHECKOUT = Path(__file__).parents[3]  # It is no checkout if this was installed from a wheel.

_PACKAGES = ("slipstream", "jax", "jaxlib", "libtpu", "numpy", "aiohttp", "grpcio", "uvicorn")
_CODE = ("benchmarks/recipes", "benchmarks/slipstream_bench", "engine", "protos", "server")
# A cloud gives one name to processors of several generations, and these tell them apart.
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "sve")


class MachineSpec(msgspec.Struct, frozen=True, kw_only=True):
    processor: str
    cores: int
    instructions: tuple[str, ...] = ()
    memory_bytes: int | None = None
    chip: str | None = None
    chips: int = 0
    chip_memory_bytes: int | None = None


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    commit: str | None = None  # It ends in "-modified" if the code has uncommitted changes.
    packages: dict[str, str] = {}
    machine: MachineSpec


@functools.cache
def this_environment() -> Environment:
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    tpus, flags = host.tpu_generations(), host.processor_flags()
    machine = MachineSpec(
        processor=host.processor_name(),
        cores=host.usable_cores(),
        instructions=tuple(flag for flag in _VECTOR_FLAGS if flag in flags),
        memory_bytes=psutil.virtual_memory().total,
        chip=tpus[0] if tpus else "gpu" if host.gpu_count() else None,
        chips=len(tpus) or host.gpu_count(),
        chip_memory_bytes=MEMORY_BYTES.get(tpus[0]) if tpus else None,
    )
    return Environment(commit=_commit(), packages=packages, machine=machine)


def _commit() -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(CHECKOUT), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if (CHECKOUT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            modified = git("status", "--porcelain", "--", *_CODE)
            return git("rev-parse", "--short=12", "HEAD") + "-modified" * bool(modified)
    # pip records the commit of what it installs from a git URL.
    origin = importlib.metadata.distribution("slipstream").read_text("direct_url.json") or "{}"
    return str(json.loads(origin).get("vcs_info", {}).get("commit_id", ""))[:12] or None
