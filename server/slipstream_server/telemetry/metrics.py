"""The server's Prometheus metrics.

A field is the whole declaration of a metric: its name after `slipstream_`, its type, its labels and
aliases, and below it the help. `/metrics` and docs/reference.md (`make reference`) follow from it.

- To count something in a front end, add a field to `FrontEndMetrics` and call it where it happens.
- To count something in the scheduler, add it to the orchestrator's `Stats`, add a field to
  `ReplicaMetrics`, and give that its value in routing/monitor.py.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from prometheus_client import Counter, Gauge, Histogram

from slipstream_server.config.docstrings import documented_fields

GaugeValue = Annotated[float, "gauge"]
CounterValue = Annotated[float, "counter"]


def metric(*aliases: str, labels: Sequence[str] = ()) -> Any:
    """Aliases are vLLM's and JetStream's names, without the `_total` that a counter is given."""
    return dataclasses.field(metadata={"aliases": aliases, "labels": labels})


@dataclass(frozen=True, kw_only=True)
class FrontEndMetrics:
    """What a front end counts as it happens. Each histogram is in seconds or in tokens."""

    requests: Counter = metric(
        "vllm:request_success", "jetstream_request_success_count", labels=["finish_reason"]
    )
    """Completions that ended with stop, length, abort or error."""
    http_requests: Counter = metric("http_requests", labels=["method", "handler", "status"])
    """HTTP requests that have ended, except probes and scrapes. `handler` is the route. It is
    `none` for an unknown path, and so is `status` if the client left first."""
    grpc_requests: Counter = metric(labels=["handler", "status"])
    """The same for gRPC calls, by method and by the name of the status."""
    requests_refused: Counter
    """Requests refused by a full queue."""
    requests_moved: Counter
    """Completions started again on another replica."""
    front_end_restarts: Counter
    """Front-end processes that were replaced."""
    log_lines_dropped: Counter
    """Lines of the log that stderr did not take, from all of the server's processes."""
    prompt_tokens: Counter = metric("vllm:prompt_tokens")
    """Prompt tokens, cached ones included."""
    queue_seconds: Histogram = metric("vllm:request_queue_time_seconds", "jetstream_queue_duration")
    """Time from queueing a completion to its first step."""
    time_to_first_token_seconds: Histogram = metric(
        "vllm:time_to_first_token_seconds", "jetstream_time_to_first_token"
    )
    """Time from queueing a completion to its first token."""
    time_per_output_token_seconds: Histogram = metric(
        "vllm:request_time_per_output_token_seconds", "jetstream_time_per_output_token"
    )
    """A completion's mean time between tokens."""
    request_duration_seconds: Histogram = metric(
        "vllm:e2e_request_latency_seconds", "jetstream_time_per_request"
    )
    """Time from queueing a completion to its last token."""
    prompt_length_tokens: Histogram = metric(
        "vllm:request_prompt_tokens", "jetstream_request_input_length"
    )
    """A prompt's tokens, counted once for all its choices."""
    output_length_tokens: Histogram = metric(
        "vllm:request_generation_tokens", "jetstream_request_output_length"
    )
    """A finished completion's tokens."""
    model_load_seconds: Gauge = metric("jetstream_model_load_time")
    """Time to find, load and compile the model."""
    start_up_seconds: Gauge = metric("jetstream_server_startup_latency")
    """Time from the start until the ports opened."""
    kv_cache_info: Gauge = metric("vllm:cache_config_info", labels=["page_size", "page_count"])
    """Always 1. The labels describe all replicas' KV cache."""


@dataclass(frozen=True, kw_only=True)
class ReplicaMetrics:
    """One replica's latest values. They are read at each scrape, so a step pays nothing."""

    replica_up: GaugeValue
    """1 while the replica serves."""
    requests_running: GaugeValue = metric("vllm:num_requests_running")
    """Sequences that hold a slot."""
    requests_waiting: GaugeValue = metric(
        "vllm:num_requests_waiting", "jetstream_prefill_backlog_size", "num_requests_waiting"
    )
    """Sequences in the queue."""
    kv_cache_usage_ratio: GaugeValue = metric(
        "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "kv_cache_utilization_perc"
    )
    """The share of KV cache pages that running sequences hold."""
    slot_usage_ratio: GaugeValue = metric("jetstream_slots_used_percentage")
    """The share of slots in use."""
    outstanding_tokens: GaugeValue
    """The router's estimate of the work left."""
    prefill_tokens_per_second_per_chip: GaugeValue
    """Prefill speed over the last --stats-interval."""
    output_tokens_per_second_per_chip: GaugeValue
    """Output speed over the last --stats-interval."""
    program_faults: GaugeValue
    """Faults that start-up found in the compiled programs."""
    fallback: Mapping[str, GaugeValue] = metric(labels=["kind"])
    """1 if start-up took this kind of fallback."""
    replica_restarts: CounterValue
    """Times that the replica's process was replaced."""
    steps: CounterValue
    """Steps sent to the device."""
    prefill_tokens: CounterValue
    """Prompt tokens computed, including again after a preemption."""
    generated_tokens: CounterValue = metric("vllm:generation_tokens")
    """Tokens generated."""
    preemptions: CounterValue = metric("vllm:num_preemptions")
    """Sequences put back in the queue to free pages."""
    prefix_cache_queries: CounterValue = metric("vllm:prefix_cache_queries")
    """Prompt tokens looked up in the prefix cache."""
    prefix_cache_hits: CounterValue = metric("vllm:prefix_cache_hits")
    """Prompt tokens found in the prefix cache."""
    spec_decode_drafts: CounterValue = metric("vllm:spec_decode_num_drafts")
    """Drafts that were verified."""
    spec_decode_draft_tokens: CounterValue = metric("vllm:spec_decode_num_draft_tokens")
    """The tokens in those drafts."""
    spec_decode_accepted_tokens: CounterValue = metric("vllm:spec_decode_num_accepted_tokens")
    """Draft tokens that were accepted."""
    spec_decode_accepted_tokens_per_position: Mapping[str, CounterValue] = metric(
        "vllm:spec_decode_num_accepted_tokens_per_pos", labels=["position"]
    )
    """The same, by a token's place in its draft, from 0."""


class Declaration(NamedTuple):
    field: str
    type: Literal["counter", "gauge", "histogram"]
    help: str
    labels: Sequence[str] = ()
    aliases: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"slipstream_{self.field}"


_TYPES: dict[Any, Any] = {
    Counter: "counter",
    CounterValue: "counter",
    Mapping[str, CounterValue]: "counter",
    Gauge: "gauge",
    GaugeValue: "gauge",
    Mapping[str, GaugeValue]: "gauge",
    Histogram: "histogram",
}


def declarations(kind: type) -> Iterator[Declaration]:
    for field, meaning in documented_fields(kind):
        if field.type not in _TYPES:
            raise TypeError(f"{field.name} must be declared as a counter, a gauge or a histogram")
        if field.name.endswith("_total"):
            raise TypeError(f"{field.name} must leave out _total, which every counter is given")
        if field.type is Histogram and not field.name.endswith(("_seconds", "_tokens")):
            raise TypeError(f"{field.name} must end in _seconds or _tokens, which set its buckets")
        yield Declaration(field.name, _TYPES[field.type], meaning, **field.metadata)


FRONT_END_METRICS = list(declarations(FrontEndMetrics))
REPLICA_METRICS = [x._replace(labels=["replica", *x.labels]) for x in declarations(ReplicaMetrics)]
