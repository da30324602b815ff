"""Keeps a process to some of a TPU host's chips, and to the cores beside them."""

import logging
import math
import os
from collections.abc import Mapping, Sequence

from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import CHIP_BOUNDS
from slipstream_engine.platform import host
from slipstream_engine.platform.host import TpuChip

log = logging.getLogger(__name__)

BOUNDS = "TPU_CHIPS_PER_PROCESS_BOUNDS"

_METRICS_PORTS = "TPU_RUNTIME_METRICS_PORTS"
_FIRST_PORT, _FIRST_METRICS_PORT = 8476, 8431  # These are libtpu's defaults.


def visible_chips() -> list[TpuChip]:
    """Returns all the chips, or those in TPU_VISIBLE_CHIPS, in the order given there."""
    chips = {chip.number: chip for chip in host.tpu_chips()}
    if not (named := os.environ.get("TPU_VISIBLE_CHIPS", "").strip()):
        return list(chips.values())
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in named.split(",")]
    if len(set(numbers)) < len(numbers) or not chips.keys() >= set(numbers):
        raise SetupError(
            f"TPU_VISIBLE_CHIPS={named} must list different chips, 0 to {len(chips) - 1}"
        )
    return [chips[number] for number in numbers]


def environments(groups: Sequence[Sequence[TpuChip]]) -> list[dict[str, str]]:
    """Returns the variables that pin a process to each group. The groups have one size."""
    if (size := len(groups[0])) == host.tpu_chip_count() or size not in CHIP_BOUNDS:
        if len(groups) > 1:
            raise SetupError(f"several replicas can have 1, 2 or 4 chips each, not {size}")
        return [{}]  # It is the only replica, and libtpu knows the host's shape better than we do.
    bounds, found = _bounds(size), []
    for chips in groups:
        port = _FIRST_PORT + chips[0].number
        # Each process is a whole slice of its own, so the replicas never wait for one another.
        found.append(
            {
                "TPU_VISIBLE_CHIPS": ",".join(str(chip.number) for chip in chips),
                BOUNDS: bounds,
                "TPU_PROCESS_BOUNDS": "1,1,1",
                "TPU_PROCESS_PORT": str(port),
                "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
                _METRICS_PORTS: ",".join(map(_metrics_port, chips)),
                "CLOUD_TPU_TASK_ID": "0",
                "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            }
        )
    return found


def warn_of_replaced_bounds(environment: Mapping[str, str]) -> None:
    if (given := os.environ.get(BOUNDS)) and (used := environment.get(BOUNDS, given)) != given:
        log.warning("%s=%s is not a replica's size, so each gets %s", BOUNDS, given, used)


def cpus_near(chips: Sequence[TpuChip]) -> frozenset[int] | None:
    """Returns the usable CPUs of the chips' NUMA nodes, or None to leave the process unpinned."""
    if not all(chip.cpus for chip in chips):
        return None
    allowed = os.sched_getaffinity(0)
    near = frozenset().union(*(chip.cpus for chip in chips)) & allowed
    # A container's CPUs may lie mostly on the other node, and a far core beats a crowded one.
    return near if len(allowed) / 4 <= len(near) < len(allowed) else None


def _bounds(size: int) -> str:
    """Keeps the environment's bounds only if they fit, since a VM may set those of all chips."""
    sides = [side.strip() for side in os.environ.get(BOUNDS, "").split(",")]
    fits = all(map(str.isdecimal, sides)) and math.prod(map(int, sides)) == size
    return os.environ[BOUNDS] if fits else CHIP_BOUNDS[size]


def _metrics_port(chip: TpuChip) -> str:
    """Every process would otherwise listen on the first port of the machine's list."""
    listed = os.environ.get(_METRICS_PORTS, "").replace(",", " ").split()
    if len(listed) >= host.tpu_chip_count():
        return listed[chip.number]
    first = int(listed[0]) if listed and listed[0].isdecimal() else _FIRST_METRICS_PORT
    return str(first + chip.number)
