"""What each host of a slice knows of its part in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from slipstream_engine.contract import Executor
from slipstream_engine.options import HostOptions

# These must be the same on every host. Each key is a name that a user would know.
Facts = Mapping[str, str]

JOIN_SECONDS = 1800  # A cluster may have to make a machine, and pull an image to it.


@dataclass(frozen=True, kw_only=True)
class Member:
    hosts: HostOptions
    secret: bytes = field(repr=False)
    settings: Facts
    # Every host calls it at once. It gives this host's executor, and facts of what it loaded.
    load: Callable[[], tuple[Executor, Facts]]

    @property
    def address(self) -> tuple[str, int]:
        """Host 0 sends its plans from here. JAX's coordinator has the port before it."""
        return self.hosts.master_addr, self.hosts.master_port + 1


def difference(ours: Facts, theirs: Facts, rank: int) -> str | None:
    """Names the first difference. Hosts that differ would give wrong tokens, or hang."""
    for name, value in ours.items():
        if (other := theirs.get(name)) != value:
            return f"the hosts differ in {name}: host 0 has {value}, and host {rank} has {other}"
    return None
