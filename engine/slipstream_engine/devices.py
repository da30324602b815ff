"""Chooses the platform and opens its devices as a mesh of one axis."""

import contextlib
import importlib.util
import logging
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from slipstream_engine import host
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.options import Device

AXIS = "model"

log = logging.getLogger(__name__)


def open_mesh(device: Device, size: int) -> Mesh:
    platform = _choose_platform(device)
    # Naming the platform makes its failure an error, where JAX would fall back to the CPU.
    # It also keeps an installed libtpu from loading on a machine without chips.
    backend = "cuda" if platform == "gpu" else platform
    jax.config.update("jax_platforms", backend)
    if platform == "cpu" and size > jax.config.values["jax_num_cpu_devices"]:
        with contextlib.suppress(RuntimeError):  # Too late once JAX has started; caught below.
            jax.config.update("jax_num_cpu_devices", size)
    try:
        devices = jax.devices(backend)
    except (RuntimeError, AssertionError) as error:
        raise SetupError(f"cannot open the {platform.upper()}: {first_line(error)}") from error
    if size > len(devices):
        raise SetupError(
            f"--tensor-parallel-size {size} needs {size} devices, "
            f"and this machine has {len(devices)} ({platform})"
        )
    return Mesh(np.array(devices[:size]), (AXIS,))


def platform_of(mesh: Mesh) -> str:
    return str(mesh.devices.flat[0].platform)


def free_memory(mesh: Mesh) -> int:
    """Bytes that each device of the mesh can still allocate."""
    if platform_of(mesh) == "cpu":
        return host.available_memory() // mesh.size
    stats = [device.memory_stats() for device in mesh.devices.flat]
    return int(min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats))


def use_compile_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            jax.config.update("jax_compilation_cache_dir", str(host.cache_folder("xla")))
        except OSError as error:
            log.warning("Compiled programs will not be kept (%s). Set XDG_CACHE_HOME.", error)
    # Our programs are many and quick, and JAX's default keeps only the slow ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _choose_platform(device: Device) -> str:
    has_tpu = host.tpu_chip_count() > 0
    has_gpu = Path("/dev/nvidiactl").exists()
    has_cuda = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if device == "auto":
        device = "tpu" if has_tpu else "gpu" if has_gpu and has_cuda else "cpu"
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
