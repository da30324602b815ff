"""Lets CPU devices and the Pallas interpreter stand in for a v5e host.

`install` changes this process, and `environment` every process that is started with it. Keep the
buckets few, as with `--max-num-batched-tokens 16 --max-num-seqs 4`. `--tpu-kernels xla` is quick.
"""

import contextlib
import functools
import os
from pathlib import Path

import jax
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.tpu import ops
from slipstream_engine.kernels.tpu.delta_net import PallasRecurrence
from slipstream_engine.planning import audit
from slipstream_engine.planning.hardware import MEMORY_BYTES
from slipstream_engine.platform import devices, host
from slipstream_engine.weights import model

ROOT = Path(__file__).parents[2]
KNOWN_OPTION = {"xla_backend_optimization_level": 0}  # The CPU's compiler knows none of a TPU's.


def install(chips=1, setattr=setattr):
    """Pass `monkeypatch.setattr`, to have it undone after a test."""

    def open_devices(device, *others):
        if device == "cpu":
            return real_open(device, *others)
        visible = os.environ.get("TPU_VISIBLE_CHIPS")
        count = len(visible.split(",")) if visible else chips
        jax.config.update("jax_platforms", "cpu")
        with contextlib.suppress(RuntimeError):  # Too late once JAX has started.
            jax.config.update("jax_num_cpu_devices", max(count, jax.config.jax_num_cpu_devices))
        return jax.devices()[:count]

    def at_start_up(served, *others):
        # The interpreter copies the cache to the host and back, which a chip would not.
        return () if served.kernels.name == "pallas" else real_audit(served, *others)

    def interpreted(*arguments):
        return real_attend(*arguments[:-1], pltpu.InterpretParams())

    real_open, real_audit = devices.open_devices, audit.at_start_up
    real_attend = ops.attention.attend
    setattr(host, "tpu_generations", lambda pci=None: ["v5e"] * chips)
    setattr(host, "choose_platform", lambda device: "cpu" if device == "cpu" else "tpu")
    setattr(devices, "open_devices", open_devices)
    setattr(devices, "free_memory", lambda found: MEMORY_BYTES["v5e"])
    setattr(model, "TPU_COMPILER_OPTIONS", dict(KNOWN_OPTION))
    setattr(audit, "at_start_up", at_start_up)
    setattr(ops.attention, "attend", functools.wraps(real_attend)(interpreted))
    setattr(ops, "PallasRecurrence", lambda _: PallasRecurrence(pltpu.InterpretParams()))


def environment(folder, chips=1, then=""):
    """The variables to add. `then` is Python that each process runs after `install`."""
    folder.mkdir(exist_ok=True)
    lines = ["from tests.support.interpreted_tpu import install", f"install({chips})", then]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {
        "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}",
        "TPU_SKIP_MDS_QUERY": "1",
        "PJRT_NPROC": "32",  # Each device's interpreter blocks a thread of JAX's pool.
    }
