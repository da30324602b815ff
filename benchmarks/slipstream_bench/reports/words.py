"""Short descriptions of workloads, machines and settings."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import msgspec

from slipstream_bench.load.workload import Workload
from slipstream_bench.results.records import LoadResult, Projection, Record
from slipstream_engine.sizes import format_bytes, format_count
from slipstream_server.telemetry.environment import MachineSpec

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The groups are in order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def work_of(result: LoadResult | Projection) -> bytes:
    """Returns a key that is equal for runs that differ only as the rounds of a series do."""
    load = result.workload.with_default_limits()
    work = msgspec.structs.replace(load, seed=0, shape_seed=load.shape_seed * load.ignore_eos)
    return msgspec.json.encode(work, order="sorted")


def model_name(result: Record) -> str:
    if result.server.get("platform") == "none":  # A mock executor only borrows a model's name.
        return "none (mock executor)"
    return result.model_id.rpartition("/")[2]


def workload_text(load: Workload) -> str:
    pace = [f"{load.request_rate:g} a second offered"] if load.request_rate else []
    if clients := min(load.max_concurrency or 0, load.num_prompts):  # Any others have no work.
        pace.append(f"{clients:,} client{'s' * (clients > 1)}")
    words = [
        f"{load.num_prompts:,} prompt{'s' * (load.num_prompts > 1)}",
        *(pace or ["all at once"]),
        request_text(load),
    ]
    return "for each chip: " * load.per_chip + ", ".join(words)


def request_text(load: Workload) -> str:
    """Describes a workload's requests, without their number or pace."""
    words = [
        *shape_texts(load),
        "chat" * (load.api == "chat"),
        "" if load.ignore_eos else _limit_text(load),
        sampling_text(**load.sampling_settings) * bool(load.temperature or load.repetition_penalty),
    ]
    return ", ".join(filter(None, words))


def _limit_text(load: Workload) -> str:
    has_own = load.own_output_lens if load.dataset else load.lengths != "fixed"
    return "answers may end early" if has_own else f"up to {load.output_len} out"


def shape_texts(load: Workload) -> list[str]:
    lengths = f"{load.input_len}/{load.output_len}" + f" {load.lengths}" * (load.lengths != "fixed")
    return [
        load.dataset or lengths,
        *[f"prefix {load.prefix_len}"] * bool(load.prefix_len),
        *[f"{load.turns} turns"] * (load.turns > 1),
        *[f"{load.n} choices"] * (load.n > 1),
        *[format_count(len(set(load.lora_modules)), "adapter")] * bool(load.lora_modules),
    ]


def sampling_text(
    temperature: float, top_p: float, top_k: int = 0, repetition_penalty: float = 1
) -> str:
    words = [
        f"temperature {temperature:g}" if temperature else "greedy",
        f"top-k {top_k}" * bool(temperature and top_k),
        f"top-p {top_p:g}" * bool(temperature and top_p < 1),
        f"repetition penalty {repetition_penalty:g}" * (repetition_penalty != 1),
    ]
    return ", ".join(filter(None, words))


def machine_text(machine: MachineSpec) -> str:
    words = f"{machine.cores} cores of {machine.processor}"
    if machine.instructions:
        words += f" ({', '.join(machine.instructions)})"
    if machine.memory_bytes:
        words += f" and {format_bytes(machine.memory_bytes)}"
    return f"{machine.chips} x {machine.chip}, with {words}" if machine.chip else words


def device_text(result: Record) -> str:
    """Names the server's device. Our own machine is that only for a server that we started."""
    facts = result.server
    machine = msgspec.to_builtins(result.environment.machine) if "flags" in facts else {}
    machine = facts.get("environment", {}).get("machine", machine)
    if facts.get("platform", "cpu") not in ("cpu", "none"):
        return f"{facts.get('chips', 1)} x {facts.get('device', facts['platform'])}"
    if "processor" in machine:
        return f"{machine.get('cores')} cores of {machine['processor']}"
    return str(facts.get("device", "a device that the server does not name"))


def precision_text(result: Record) -> str:
    """Names a server's number formats, as it reports them or as a peer was started with."""
    facts = result.server
    if "flags" in facts:
        given = re.findall(r"--(?:dtype|quantization) (\S+)", facts["flags"])
        return " ".join(given) or str(facts.get("dtype", ""))
    dtype, quantization = facts.get("dtype"), facts.get("quantization", "none")
    if dtype is None:
        return "dtype not reported"
    cache = facts.get("kv_cache_dtype", dtype)
    weights = dtype if quantization == "none" else f"{quantization} weights"
    return f"{weights}, {cache} cache" if quantization != "none" or cache != dtype else str(dtype)


def dtype_text(quantization: str | None, kv_cache_dtype: str | None) -> str:
    """A bare name such as int8 means that the cache is in int8 too, as in JetStream's tables."""
    if quantization in (None, "none"):
        return "bf16" + ", int8 cache" * (kv_cache_dtype == "int8")
    return f"{quantization}" + " weights" * (kv_cache_dtype != "int8")
