"""The server's Prometheus metrics."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from slipstream_engine.contract import Fallback
from slipstream_server.orchestrator.messages import Stats
from slipstream_server.routing.router import Router
from slipstream_server.telemetry.metric_aliases import WithAliases, without_path
from slipstream_server.telemetry.throughput import Throughput

_SECONDS = [
    round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, router: Router, throughput: Throughput, model_name: str) -> None:
        self._model_name = model_name
        self._scraped = scraped = CollectorRegistry()
        scraped.register(_ReplicaCollector(router, throughput))
        own: CollectorRegistry | None = scraped
        if router.seat.of > 1:  # Each front end counts in a file, and a scrape adds them all up.
            MultiProcessCollector(scraped)  # type: ignore[no-untyped-call]
            own = None

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"slipstream_{name}", meaning, labels, registry=own)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(
                f"slipstream_{name}", meaning, labels, registry=own, multiprocess_mode="max"
            )

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = _SECONDS if name.endswith("_seconds") else _TOKENS
            return Histogram(f"slipstream_{name}", meaning, buckets=buckets, registry=own)

        self.requests = counter("requests", "Completions that ended, by reason.", "finish_reason")
        for reason in ("stop", "length", "abort", "error"):
            self.requests.labels(reason)  # A rate misses the first event of a series not yet there.
        self.refusals = counter("requests_refused", "Requests turned away by a full queue.")
        self.moves = counter("requests_moved", "Completions started again on another replica.")
        restarts = counter("front_end_restarts", "Front ends that were replaced.")
        # With several, the earlier processes' counts are still in their files.
        restarts.inc(router.seat.restarts if own else min(1, router.seat.restarts))
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.queue_time = histogram("queue_seconds", "From being queued to the first step.")
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From being queued to the first token."
        )
        self.time_per_token = histogram(
            "time_per_output_token_seconds", "A completion's mean time between tokens."
        )
        self.duration = histogram(
            "request_duration_seconds", "From being queued to the last token."
        )
        self.prompt_length = histogram("prompt_length_tokens", "A prompt's tokens.")
        self.output_length = histogram("output_length_tokens", "A finished completion's tokens.")
        self.load_time = gauge("model_load_seconds", "Finding, loading and compiling the model.")
        self.start_up_time = gauge("start_up_seconds", "The same, and on until the ports opened.")
        pages = sum(replica.limits.page_count for replica in router.replicas)
        cache = gauge("kv_cache_info", "The cache of all replicas.", "page_size", "page_count")
        cache.labels(router.limits.page_size, pages).set(1)

    def collector(self, *, is_named: bool) -> Collector:
        """`is_named` says that the operator chose the model's name, which is then never hidden."""
        name = self._model_name
        return WithAliases(self._scraped, name if is_named else without_path(name))


class _ReplicaCollector(Collector):
    """Reads the latest figures at each scrape, so that a step pays nothing for them."""

    def __init__(self, router: Router, throughput: Throughput) -> None:
        self._router = router
        self._throughput = throughput

    def collect(self) -> Iterator[Metric]:
        replicas, speeds = self._router.replicas, self._throughput.speeds
        stats = dict(
            zip(Stats._fields, zip(*(x.stats for x in replicas), strict=True), strict=True)
        )
        usage = [x.stats.pages_in_use / x.limits.page_count for x in replicas]
        slots = [x.stats.running / x.limits.max_sequences for x in replicas]
        work = self._router.balancer.outstanding_work()
        faults = [len(x.info.program_faults) for x in replicas]
        prefill, output = zip(*speeds, strict=True)
        for name, meaning, values in (
            ("replica_up", "Whether it is serving.", [int(x.is_up) for x in replicas]),
            ("requests_running", "Sequences that hold a slot.", stats["running"]),
            ("requests_waiting", "Sequences in the queue.", stats["waiting"]),
            ("kv_cache_usage_ratio", "The share of pages that running sequences hold.", usage),
            ("slot_usage_ratio", "The share of slots that are held.", slots),
            ("outstanding_tokens", "The router's estimate of the work left.", work),
            ("prefill_tokens_per_second_per_chip", "Over the last interval.", prefill),
            ("output_tokens_per_second_per_chip", "Over the last interval.", output),
            ("program_faults", "Faults that its start found in the compiled programs.", faults),
        ):
            yield _by_replica(GaugeMetricFamily, name, meaning, values)
        yield self._fallbacks()
        restarts = [replica.restarts for replica in replicas]
        yield _by_replica(CounterMetricFamily, "replica_restarts", "Times replaced.", restarts)
        for name, meaning, field in (
            ("steps", "Steps sent to the device.", "steps"),
            ("prefill_tokens", "Prompt tokens computed, and not found.", "prefill_tokens"),
            ("generated_tokens", "Tokens generated.", "output_tokens"),
            ("preemptions", "Sequences put back in the queue for pages.", "preemptions"),
            ("prefix_cache_queries", "Prompt tokens looked up.", "prefix_query_tokens"),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", "prefix_hit_tokens"),
        ):
            yield _by_replica(CounterMetricFamily, name, meaning, stats[field])

    def _fallbacks(self) -> Metric:
        meaning = "Whether its start gave this up, in order to serve at all."
        family = GaugeMetricFamily("slipstream_fallback", meaning, labels=["replica", "kind"])
        for index, replica in enumerate(self._router.replicas):
            for kind in get_args(Fallback):
                family.add_metric([str(index), kind], int(kind in replica.info.fallbacks))
        return family


def _by_replica(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    values: Sequence[float],
) -> Metric:
    family = kind(f"slipstream_{name}", meaning, labels=["replica"])
    for index, value in enumerate(values):
        family.add_metric([str(index)], value)
    return family
