"""Gathers the front ends' and the replicas' metrics for a scrape."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from slipstream_server.telemetry.lora_gauges import LoraUse
from slipstream_server.telemetry.metric_aliases import WithAliases, without_path
from slipstream_server.telemetry.metrics import (
    FRONT_END_METRICS,
    REPLICA_METRICS,
    Declaration,
    FrontEndMetrics,
    ReplicaMetrics,
)

_SECONDS = [
    round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Exporter(Collector):
    def __init__(
        self,
        model_name: str,
        read_replicas: Callable[[], Sequence[ReplicaMetrics]],
        read_lora: Callable[[], LoraUse | None],
        *,
        front_ends: int,
        restarts: int,  # How often this front end has been replaced.
    ) -> None:
        self._model_name, self._read_replicas = model_name, read_replicas
        self._read_lora = read_lora
        self._registry = CollectorRegistry()
        own: CollectorRegistry | None = self._registry
        if front_ends > 1:  # Each front end counts in a file, and a scrape adds the files up.
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            own = None
            restarts = min(1, restarts)  # The earlier restarts are still counted in their files.
        self.metrics = FrontEndMetrics(**{x.field: _instrument(x, own) for x in FRONT_END_METRICS})
        self.metrics.front_end_restarts.inc(restarts)
        # Prometheus's rate() misses the first event of a series that did not exist before it.
        for reason in ("stop", "length", "abort", "error"):
            self.metrics.requests.labels(reason)
        if front_ends > 1:
            _reserve_space()

    def with_aliases(self, *, is_named: bool) -> Collector:
        """`is_named` says that the operator chose the model's name, which is then never hidden."""
        name = self._model_name if is_named else without_path(self._model_name)
        return WithAliases(self, name, self._read_lora)

    def collect(self) -> Iterator[Metric]:
        replicas = self._read_replicas()
        for declared in REPLICA_METRICS:
            kind = CounterMetricFamily if declared.type == "counter" else GaugeMetricFamily
            family = kind(declared.name, declared.help, labels=declared.labels)
            for index, replica in enumerate(replicas):
                found = getattr(replica, declared.field)
                if isinstance(found, Mapping):  # The metric has a second label.
                    for label, value in found.items():
                        family.add_metric([str(index), label], value)
                else:
                    family.add_metric([str(index)], found)
            yield family
        yield from self._registry.collect()


def _reserve_space() -> None:
    """The files are sparse and mapped, so a new series on a full disk would be a bus error."""
    for path in Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob(f"*_{os.getpid()}.db"):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), file.read(), 0)


def _instrument(declared: Declaration, registry: CollectorRegistry | None) -> Any:
    arguments = declared.name, declared.help, declared.labels
    if declared.type == "counter":
        return Counter(*arguments, registry=registry)
    if declared.type == "gauge":
        return Gauge(*arguments, registry=registry, multiprocess_mode="max")
    buckets = _SECONDS if declared.name.endswith("_seconds") else _TOKENS
    return Histogram(*arguments, registry=registry, buckets=buckets)
