"""The TPU hosts that can be planned for without having one."""

from dataclasses import dataclass

from slipstream_engine.errors import SetupError


@dataclass(frozen=True)
class Hardware:
    generation: str
    chips: int
    memory_bytes: int  # Of each chip's HBM, less what the runtime keeps for itself.

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips}"


_MEMORY_GIB = {"v5e": 15.75, "v6e": 31.24}  # The limits that the TPU compiler enforces.

HOSTS = tuple(
    Hardware(generation, chips, int(memory * 2**30))
    for generation, memory in _MEMORY_GIB.items()
    for chips in (1, 4, 8)
)


def find_hardware(name: str) -> Hardware:
    wanted = name.strip().lower().replace("v5litepod", "v5e")  # Google Cloud's name for it.
    for host in HOSTS:
        if host.name == wanted:
            return host
    raise SetupError(f"--hardware {name!r} is not one of {', '.join(host.name for host in HOSTS)}")
