"""Chooses the platform and opens its devices as a mesh of one axis."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh, PartitionSpec

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.options import Device, HostOptions
from slipstream_engine.platform import host
from slipstream_engine.platform.progress import waiting_for

AXIS = "model"

_BARRIER_MILLISECONDS = 24 * 3600 * 1000
_barriers = itertools.count()

_REMEDIES = {
    "busy": "another process holds the chips, and `sudo fuser /dev/vfio/*` names it",
    "already in use": "a chip belongs to one process at a time",
    "lockfile": "if no other process is using the chips, delete /tmp/libtpu_lockfile",
    "Permission denied": "this user needs to read and write /dev/vfio/*",
}


def open_devices(device: Device, cpu_devices: int, hosts: HostOptions = HostOptions()) -> list[Any]:
    """Returns every chip of the hosts, or on CPU `cpu_devices` devices in total."""
    platform = host.choose_platform(device)
    # Naming the platform makes its failure an error, where JAX would fall back to the CPU.
    # It also keeps an installed libtpu from loading on a machine without chips.
    backend = "cuda" if platform == "gpu" else platform
    jax.config.update("jax_platforms", backend)
    if platform == "cpu" and (
        hosts.nnodes > 1 or cpu_devices > jax.config.values["jax_num_cpu_devices"]
    ):
        with contextlib.suppress(RuntimeError):  # Too late once JAX has started.
            jax.config.update("jax_num_cpu_devices", cpu_devices // hosts.nnodes)
    try:
        if hosts.nnodes > 1:
            _join(hosts)
        found = jax.devices(backend)
    except (RuntimeError, AssertionError) as error:
        # Drop JAX's advice, which is to allow a fallback to the CPU.
        cause = first_line(error).partition(" (set JAX_PLATFORMS")[0]
        remedy = next((f"; {text}" for sign, text in _REMEDIES.items() if sign in str(error)), "")
        raise SetupError(f"cannot open the {platform.upper()}: {cause}{remedy}") from error
    return found[:cpu_devices] if platform == "cpu" else found


def _join(hosts: HostOptions) -> None:
    name = f"[{hosts.master_addr}]" if ":" in hosts.master_addr else hosts.master_addr
    address = f"{name}:{hosts.master_port}"
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    jax.distributed.initialize(
        address,
        hosts.nnodes,
        hosts.node_rank,
        cluster_detection_method="deactivate",  # Detection would query a cloud's metadata server.
        coordinator_bind_address=address,  # The default listens on every interface.
        shutdown_timeout_seconds=5,
    )
    if hosts.is_on_one_machine:
        register_backend_factory(
            "cpu", functools.partial(_cpu_client, hosts.master_addr), fail_quietly=False
        )


def _cpu_client(address: str) -> Any:
    """Binds the CPU's collectives to `address`. JAX has no setting for that, and would use the
    machine's name, so this uses private API. A test with two hosts fails if that API moves."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    assert distributed.global_state.client
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    return xla_bridge.make_cpu_client(gloo)


def wait_for_hosts(mesh: Any) -> None:
    """Waits for a mesh's hosts, which may take far longer than a collective's timeout. JAX's
    public barrier is itself a collective, so this uses the coordinator's private one."""
    from jax._src import distributed

    if (client := distributed.global_state.client) and mesh.is_multi_process:
        # A host that hangs or fails is ended by its own supervisor, which ends the others too.
        with waiting_for("the other hosts to compile"):
            client.wait_at_barrier(f"slipstream-{next(_barriers)}", _BARRIER_MILLISECONDS)


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """On a TPU, neighbours along the axis are neighbours on a ring of links."""
    if len(devices).bit_count() != 1:  # JAX refuses a subset that is not a rectangle.
        return Mesh(np.array(devices), (AXIS,))
    return Mesh(mesh_utils.create_device_mesh((len(devices),), devices), (AXIS,))


def check_links(chips: Sequence[Any], count: int) -> None:
    """Runs an all-reduce over a replica's chips, which tests every link that a step uses."""
    if len(chips) < count:
        raise SetupError(f"a replica needs {count} chips, and this one has opened {len(chips)}")
    if count == 1:
        return

    def add_up() -> Any:
        return jax.lax.psum(jax.lax.axis_index(AXIS), AXIS)

    try:
        mesh = mesh_of(chips[:count])
        total = jax.jit(jax.shard_map(add_up, mesh=mesh, in_specs=(), out_specs=PartitionSpec()))()
        if int(total) != sum(range(count)):
            raise RuntimeError("a sum over them is wrong")
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = first_line(error)
        raise SetupError(f"a replica's {count} chips cannot work together: {cause}") from error


def free_memory(devices: Sequence[Any]) -> int:
    """Bytes that each of the devices can still allocate. Every host gets the same answer."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    if own[0].platform == "cpu":
        free = host.available_memory() // len(own)
    else:
        stats = [device.memory_stats() for device in own]
        free = int(min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats))
    if len(own) == len(devices):
        return free
    # In MiB, since JAX's integers have 32 bits.
    return int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20


def total_memory(devices: Sequence[Any]) -> int:
    """Bytes that each of this host's devices could allocate if it held nothing."""
    if devices[0].platform == "cpu":
        return host.total_memory() // len(devices)
    return int(min(device.memory_stats()["bytes_limit"] for device in devices))
