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


# The limits that the TPU compiler enforces, rounded down.
MEMORY_BYTES = {"v5e": int(15.75 * 2**30), "v6e": int(31.24 * 2**30)}

HOSTS = tuple(
    Hardware(generation, chips, memory)
    for generation, memory in MEMORY_BYTES.items()
    for chips in (1, 4, 8)
)


def find_hardware(name: str) -> Hardware:
    wanted = name.strip().lower().replace("v5litepod", "v5e")  # Google Cloud's name for it.
    for host in HOSTS:
        if host.name == wanted:
            return host
    raise SetupError(f"--hardware {name!r} is not one of {', '.join(host.name for host in HOSTS)}")
