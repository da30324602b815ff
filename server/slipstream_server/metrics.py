"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slipstream_server.orchestrator.messages import Stats

_SECONDS = [
    round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)
]


class Metrics:
    def __init__(self, stats: Callable[[], Stats], page_count: int) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_SchedulerCollector(stats, page_count))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"slipstream_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"slipstream_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Completions that ended, by reason.", "finish_reason")
        self.refusals = counter("requests_refused", "Requests turned away by a full queue.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.time_to_first_token = seconds(
            "time_to_first_token_seconds", "From being queued to the first token."
        )
        self.time_per_token = seconds(
            "time_per_output_token_seconds", "A completion's mean time between tokens."
        )
        self.duration = seconds("request_duration_seconds", "From being queued to the last token.")


class _SchedulerCollector(Collector):
    """Reads the latest figures at each scrape, so that a step pays nothing for them."""

    def __init__(self, stats: Callable[[], Stats], page_count: int) -> None:
        self._stats = stats
        self._page_count = page_count

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        usage = stats.pages_in_use / self._page_count
        for name, meaning, value in (
            ("requests_running", "Sequences that hold a slot.", stats.running),
            ("requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_ratio", "The share of pages that running sequences hold.", usage),
        ):
            yield GaugeMetricFamily(f"slipstream_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Steps sent to the device.", stats.steps),
            ("preemptions", "Sequences put back in the queue for pages.", stats.preemptions),
            ("prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_query_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", stats.prefix_hit_tokens),
        ):
            yield CounterMetricFamily(f"slipstream_{name}", meaning, value)
