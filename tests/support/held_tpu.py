"""As a `sitecustomize`, this gives every process a v5e chip that another one holds."""

import jax

from slipstream_engine.platform import host


def busy(backend=None):
    raise RuntimeError("open(/dev/vfio/0): Device or resource busy")


host.tpu_generations = lambda pci=None: ["v5e"]
host.choose_platform = lambda device: "tpu"
jax.devices = busy
