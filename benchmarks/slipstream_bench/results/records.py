"""The kinds of result. None holds a host name, a user name, a path or a key."""

import datetime
import re
import shlex
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from slipstream_bench.common.variables import is_secret
from slipstream_bench.load.draft_counts import DraftCounts
from slipstream_bench.load.workload import Workload
from slipstream_server.telemetry.environment import Environment, this_environment

FORMAT_VERSION = 3
COST_MODEL = "the cost model"
FASTEST = "fastest"  # The subject of the check that ends a sweep, and names its flags.
PLAIN = "plain"  # In a result's `server`, the label of the same server without its drafter.


class Record(Struct, frozen=True, kw_only=True, tag_field="kind"):
    format_version: int = FORMAT_VERSION
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    recipe: str | None = None
    recipe_digest: str | None = None  # The recipe's digest when the result was made.
    partial: bool = False  # The command that made it did not reach its end.
    label: str
    model_id: str
    doubts: dict[str, str] = {}  # Why its figures may mislead, each under a short name.
    # The engine's device and settings, with its own `environment` if it was asked over a socket.
    server: dict[str, Any] = {}
    environment: Environment = field(default_factory=this_environment)


R = TypeVar("R", bound=Record)


def of_type(kind: type[R], results: Iterable[Record]) -> list[R]:
    return [result for result in results if isinstance(result, kind)]


class _EngineRecord(Record, frozen=True, kw_only=True):
    """A result of our own engine, whose number of chips is always known."""

    chips: int = 1


class LoadResult(Record, frozen=True, kw_only=True, tag="load"):
    """Keys take the names that `vllm bench serve` gives them. None stands for not known."""

    chips: int | None = None
    protocol: Literal["HTTP", "gRPC"] | None = None
    workload_name: str | None = None
    workload: Workload
    dataset_sha256: str | None = None  # Of the file.
    prompts_sha256: str | None = None  # Of what was read from it, however it was saved.
    skipped_prompts: int | None = None
    cut_short: bool = False  # This very run was interrupted, so its rates are too low.
    duration: float
    completed: int
    failed: int
    failures: dict[str, int] = {}
    wrong_length: int = 0  # Answers that were not as long as was asked.
    # These two are only known where the model ends its answers.
    cut_answers: int | None = None  # Choices that reached the limit on their length.
    answers_sha256: str | None = None  # Of their texts, in any order.
    speculation: DraftCounts | None = None  # What the server's counters gained in the run.
    total_input_tokens: int | None
    total_cached_tokens: int | None
    total_output_tokens: int
    total_events: int | None = None
    request_throughput: float
    output_throughput: float
    total_token_throughput: float | None
    output_throughput_per_chip: float | None
    total_token_throughput_per_chip: float | None
    good_requests: int | None = None
    request_goodput: float | None = None
    price_per_chip_hour: float | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_million_tokens: float | None = None
    mean_ttft_ms: float | None = None
    median_ttft_ms: float | None = None
    p90_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    median_tpot_ms: float | None = None
    p90_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    mean_itl_ms: float | None = None
    median_itl_ms: float | None = None
    p90_itl_ms: float | None = None
    p99_itl_ms: float | None = None
    mean_e2el_ms: float | None = None
    median_e2el_ms: float | None = None
    p90_e2el_ms: float | None = None
    p99_e2el_ms: float | None = None
    peak_memory_bytes: int | None = None
    front_end_cpu_seconds: float | None = None
    generator_cpu_share: float | None = None
    generator_lag_ms: float | None = None

    @property
    def has_drafter(self) -> bool:
        """A drafter may draft nothing in a run, so the server's settings count too."""
        has_drafted = self.speculation and self.speculation.num_draft_tokens
        return bool(has_drafted or self.server.get(PLAIN) or self.server.get("speculation"))


class Peaks(Struct, frozen=True):
    """What one chip can read and compute in a second."""

    source: Literal["measured", "published", "given"]
    memory_bytes: float
    float_operations: float
    int8_operations: float


class StepShape(Struct, frozen=True):
    sequences: int
    tokens: int  # New tokens in each sequence. A decode has one.
    context: int  # Tokens of each sequence that are already in the cache.

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.sequences, self.tokens, self.context


class Step(Struct, frozen=True, kw_only=True):
    shape: StepShape
    median_ms: float
    min_ms: float
    max_ms: float
    memory_ms: float | None  # The roofline is the longer of these two.
    compute_ms: float | None

    @property
    def roofline(self) -> tuple[float, str]:
        """The bound in milliseconds, or 0 without peaks, and the resource that sets it."""
        return max((self.memory_ms or 0, "memory"), (self.compute_ms or 0, "arithmetic"))


class StepsResult(_EngineRecord, frozen=True, kw_only=True, tag="steps"):
    priced_by: str | None = None  # If this is set, the steps were priced and not timed.
    temperature: float
    top_p: float
    repeats: int | None = None
    peaks: Peaks | None
    steps: tuple[Step, ...]


class HostCosts(Struct, frozen=True, kw_only=True):
    """The host's measured overheads, in seconds."""

    step: float  # The fixed cost of a turn of a replica's loop.
    step_per_sequence: float  # What each running sequence adds to a turn.
    dispatch: float = 0  # JAX's calls and uploads for a step, where its price leaves them out.
    draft_dispatch: float = 0  # The same for a step of a draft model.
    front_end_per_request: float = 0
    front_end_per_token: float

    def front_end(self, requests: float, tokens: float) -> float:
        return requests * self.front_end_per_request + tokens * self.front_end_per_token


class Outcome(Struct, frozen=True, kw_only=True):
    output_throughput: float
    total_token_throughput: float
    replicas_output_throughput: float  # Before the front end's rate caps it.
    latencies: dict[str, float] = {}  # Under the names that a LoadResult gives them.
    good_requests: int | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_million_tokens: float | None = None


class Drafting(Struct, frozen=True):
    drafter: str  # The draft model's name, or ngram.
    acceptance: float  # It is assumed, for each draft token once those before it are accepted.
    counts: DraftCounts


class Projection(_EngineRecord, frozen=True, kw_only=True, tag="projection"):
    workload_name: str | None = None
    workload: Workload
    hardware: str
    priced_by: str | None  # None where the prices are from measured steps.
    host: HostCosts
    price_per_chip_hour: float | None = None
    completed: int | None = None
    projected: Outcome
    halved: Outcome | None  # With the assumed efficiencies halved, where there are any.
    total_input_tokens: int
    total_output_tokens: int
    steps: int
    preemptions: int
    seconds: dict[str, float]  # The mean replica's time by activity, which adds up to the run.
    drafting: Drafting | None = None


class QualityResult(_EngineRecord, frozen=True, kw_only=True, tag="quality"):
    text: str
    window: int
    tokens: int
    mean_kl: float
    same_top_token: float
    exact_perplexity: float
    perplexity: float


class ProbeResult(_EngineRecord, frozen=True, kw_only=True, tag="probe"):
    name: str
    meaning: str  # With the unit.
    values: tuple[float, ...]  # One for each round.
    at_most: float
    details: dict[str, float] = {}  # What the last value was made of.


# "degraded" works only by a fallback or with a faulty program. "cut" ran out of time.
Verdict = Literal["passed", "degraded", "failed", "cut", "interrupted"]


class Check(Struct, frozen=True, omit_defaults=True):
    """One finding of a stage of `qualify`. A note does not affect the stage's verdict."""

    subject: str
    verdict: Verdict | Literal["note"]
    detail: str = ""
    figures: dict[str, float] = {}  # Each is measured, and its name has its unit.
    logprobs: tuple[float, ...] = ()  # For a later stage to compare its own with.


class StageResult(Record, frozen=True, kw_only=True, tag="stage"):
    """A stage of `qualify`. The steps and loads that it measured follow it, under its label."""

    verdict: Verdict
    cause: str = ""  # Why the stage ended early.
    seconds: float = 0
    checks: tuple[Check, ...] = ()
    log: tuple[str, ...] = ()  # The last lines that its processes wrote.


Result = LoadResult | StepsResult | Projection | QualityResult | ProbeResult | StageResult


def public_name(name: str) -> str:
    """Returns a hub's name unchanged, but only the last part of a path."""
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name
    return PurePath(name.replace("\\", "/")).name or "model" if is_path else name


def public_settings(settings: dict[str, str]) -> dict[str, str]:
    return {name: _public_value(name, value) for name, value in settings.items()}


def public_flags(flags: str) -> str:
    words = [
        part for x in shlex.split(flags) for part in (x.split("=", 1) if x[:1] == "-" else [x])
    ]
    return " ".join(map(_public_value, ["", *words], words))


def _public_value(name: str, value: str) -> str:
    if is_secret(name, value) or re.search(r"(proxy|host|url|endpoint|user)$", name, re.IGNORECASE):
        return "(hidden)"
    return "(a path or address)" if "/" in value else value


def public_workload(workload: Workload) -> Workload:
    return msgspec.structs.replace(
        workload.with_default_limits(),
        dataset=workload.dataset and PurePath(workload.dataset).name,
        tokenizer=workload.tokenizer and public_name(workload.tokenizer),
        lora_modules=tuple(map(public_name, workload.lora_modules)),
    )
