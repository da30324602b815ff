"""The schema of a recipe: the model, the servers and their flags, and the work to measure."""

import dataclasses
import datetime
import json
import shlex
from typing import Annotated, Any, Literal, TypeVar

import click
import msgspec
from msgspec import Meta, Struct

from slipstream_bench.load.workload import (
    Count,
    Positive,
    Share,
    Temperature,
    Workload,
    check_sampling,
)
from slipstream_engine.contract import Sampling
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.config.flags import flags_by_name, llm_flags
from slipstream_server.config.options import TrafficOptions

Flags = dict[str, Any]  # Flags of `slipstream serve`, with _ for -.
Counts = Annotated[tuple[Count, ...], Meta(min_length=1)]
ProbeName = Literal[
    "loop_ms",
    "http_token_us",
    "grpc_token_us",
    "cold_start_s",
    "warm_start_s",
    "longest_gap",
    "spare_memory_mb",
    "long_prompt_growth_mb",
    "long_context_slowdown",
    "refusal_s",
    "tenfold_cost",
    "overload_loss",
    "unread_memory_mb",
    "soak_faults",
    "lora_soak_faults",
    "update_time",
    "update_peak",
    "update_growth_mb",
    "scoring_ratio",
    "in_process_loss",
    "urgent_wait",
    "run_batch_loss",
]
Options = TypeVar("Options", EngineOptions, SourceOptions)


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Server(_Table, frozen=True, kw_only=True):
    serve: Flags = {}
    peer: Literal["llama.cpp", "vllm", "openvino"] | None = None
    flags: str = ""  # The peer's command-line flags.
    gguf: Literal["q8_0", "q4_0"] = "q8_0"  # For llama.cpp.
    draft_model: str | None = None  # For llama.cpp, which reads it from the same kind of file.
    plain: str | None = None  # For a server with a drafter, the same server without it.
    acceptance: Annotated[float, Meta(ge=0, le=1)] | None = None  # What a projection assumes.
    # It gets this many adapters of --max-lora-rank, and its requests are spread over them.
    random_adapters: Count | None = None
    environment: dict[str, str] = {}
    waiting_ms: Positive | None = None  # Serves from mock executors, whose steps take this long.

    def __post_init__(self) -> None:
        if self.flags and not self.peer:
            raise ValueError("`flags` are a peer's; give Slipstream's under `serve`")
        if self.peer and (self.serve or self.waiting_ms):
            raise ValueError("a peer takes `flags`, and neither `serve` nor `waiting_ms`")
        if self.draft_model and self.peer != "llama.cpp":
            raise ValueError("`draft_model` is llama.cpp's; others take a speculative config")
        shlex.split(self.flags)


class StepGrid(_Table, frozen=True, kw_only=True):
    batch_sizes: Counts = (1, 4, 16, 64)
    context_lens: tuple[Count, ...] = (128, 1024)
    prefill_lens: Counts = (64, 128, 512)
    prefill_context_lens: tuple[Annotated[int, Meta(ge=0)], ...] = (0, 512)
    repeats: Count = 7
    temperature: Temperature = 0.0
    top_p: Share = 1.0

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_p)

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=self.temperature, top_p=self.top_p)

    @property
    def sizes(self) -> list[tuple[int, int, int]]:
        """For each step: its sequences, the new tokens of each, and their cached tokens."""
        decodes = [(n, 1, context) for context in self.context_lens for n in self.batch_sizes]
        prefills = [(1, n, x) for x in self.prefill_context_lens for n in self.prefill_lens]
        return list(dict.fromkeys(decodes + prefills))


class Quality(_Table, frozen=True, kw_only=True):
    text: str
    window: Annotated[int, Meta(ge=4)] = 1024


class Published(_Table, frozen=True, kw_only=True):
    by: str
    date: datetime.date
    batch_size: Count
    tokens_per_second: Positive
    remark: str = ""


class BackTest(_Table, frozen=True, kw_only=True):
    """What others measured for the recipe's steps, in their order, or for its one workload."""

    by: str
    ms: tuple[Positive, ...] = ()
    tokens_per_second: Positive | None = None
    within: tuple[float, float]  # The aim for our time over theirs.
    remark: str = ""


class Recipe(_Table, frozen=True, kw_only=True):
    # These three are filled in when the file is read.
    name: str = ""
    file: str = ""
    digest: str = ""  # A hash of the keys that a measurement depends on.
    title: str = ""  # Recipes with the same title share a section of summary.md.
    position: int = 100  # Sections are sorted by this, and then by their recipes' names.
    about: str = ""
    plot: bool = True
    model: str
    hardware: str = "cpu"
    rounds: Count = 1
    price: Positive | None = None  # The price of a chip-hour.
    serve: Flags = {}
    servers: Annotated[dict[str, Server], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: {"Slipstream": Server()}
    )
    workloads: dict[str, Workload] = {}
    steps: StepGrid | None = None  # It has the flags of `step`.
    quality: Quality | None = None  # It measures the distance from float32.
    probes: dict[ProbeName, Annotated[float, Meta(ge=0, le=1e12)]] = {}  # Each one's upper target.
    published: Published | None = None  # These are others' figures for the same work.
    back_test: BackTest | None = None

    @property
    def on_tpu(self) -> bool:
        return self.hardware not in ("cpu", "gpu")

    @property
    def engines(self) -> dict[str, Flags]:
        """The flags of each server that runs our real engine, by label."""
        own = {name: x for name, x in self.servers.items() if not (x.peer or x.waiting_ms)}
        return {name: self.flags_of(server) for name, server in own.items()}

    def flags_of(self, server: Server) -> Flags:
        return {"device": "tpu" if self.on_tpu else self.hardware} | self.serve | server.serve


_FLAGS = llm_flags() | flags_by_name(TrafficOptions)  # The flags that a recipe may give.


def options_from(kind: type[Options], flags: Flags) -> Options:
    names = {field.name for field in dataclasses.fields(kind)} & flags.keys()
    return kind(**{name: flag_value(name, flags[name]) for name in names})


def as_arguments(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        words.append(
            f"--{'no-' * (not value)}{flag}" if type(value) is bool else f"--{flag}={_text(value)}"
        )
    return words


def as_words(flags: Flags) -> list[str]:
    """Like `as_arguments`, but with each value as a word of its own, for display."""
    return [word for argument in as_arguments(flags) for word in argument.split("=", 1)]


def flag_value(name: str, value: Any) -> Any:
    if name not in _FLAGS:
        raise click.UsageError("this is no flag of `slipstream serve` that a recipe may give")
    flag = _FLAGS[name]
    if (flag.type is click.BOOL) != (type(value) is bool):
        raise click.UsageError(f"it {'must' if flag.type is click.BOOL else 'cannot'} be a boolean")
    return flag.type.convert(_text(value), flag, None)


def _text(value: Any) -> str:
    """A table is the value of a flag that takes JSON. A command line gives it as a struct."""
    if isinstance(value, Struct):
        value = {x: y for x, y in msgspec.structs.asdict(value).items() if y is not None}
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
