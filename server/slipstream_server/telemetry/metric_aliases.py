"""Our metrics again, under the names that tools made for vLLM and JetStream read."""

import hashlib
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from slipstream_server.telemetry.lora_gauges import LoraUse, lora_gauges
from slipstream_server.telemetry.metrics import FRONT_END_METRICS, REPLICA_METRICS

_ALIASES = {metric.name: metric.aliases for metric in FRONT_END_METRICS + REPLICA_METRICS}
# These map our labels to theirs. Other labels are merged, as a gateway wants one series per server.
_JETSTREAM_LABELS = {"le": "le"}
_HTTP_LABELS = {"method": "method", "handler": "handler", "status": "status"}
_VLLM_LABELS = {
    "le": "le",
    "finish_reason": "finished_reason",
    "position": "position",
    "page_size": "block_size",
    "page_count": "num_gpu_blocks",
}


def without_path(model: str) -> str:
    """Hides a model's path, because a scraper needs no API key. A hub or preset name is kept,
    because gateways route on it."""
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and not os.path.exists(model)
    return model if is_name else "unnamed"


def _server_id() -> str:
    """JetStream's id is $HOSTNAME, which a container sets to its own name. Elsewhere the host's
    name may reveal whose machine it is, so its hash tells the servers apart."""
    hashed = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:12]
    return os.environ.get("HOSTNAME") or hashed


class WithAliases(Collector):
    """Makes the aliases at each scrape, so that nothing is counted twice or goes stale."""

    def __init__(
        self, own: Collector, model_name: str, read_lora: Callable[[], LoraUse | None]
    ) -> None:
        self._own, self._read_lora, self._id = own, read_lora, _server_id()
        self._styles = {  # By an alias's first word: the labels that it keeps, and those it adds.
            "vllm": (_VLLM_LABELS, {"model_name": model_name}),
            "jetstream": (_JETSTREAM_LABELS, {"id": self._id}),
            "http": (_HTTP_LABELS, {}),
        }

    def collect(self) -> Iterator[Metric]:
        for family in self._own.collect():
            # In the text format, each creation time would show as an extra gauge.
            family.samples = [x for x in family.samples if not x.name.endswith("_created")]
            yield family
            for name in _ALIASES.get(family.name, ()):
                # Two of JetStream's names have no prefix.
                style = self._styles.get(re.split("[:_]", name)[0], self._styles["jetstream"])
                yield _alias(family, name, *style)
        if use := self._read_lora():
            yield from lora_gauges(use, self._id)


def _alias(family: Metric, name: str, kept: Mapping[str, str], added: Mapping[str, str]) -> Metric:
    series: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    for sample in family.samples:
        if "finish_reason" not in kept and sample.labels.get("finish_reason") in ("abort", "error"):
            continue  # With no label to tell them apart, these would pass for successes.
        labels = tuple((kept[x], _grouped(x, y)) for x, y in sample.labels.items() if x in kept)
        series.setdefault((sample.name.removeprefix(family.name), labels), []).append(sample.value)
    merge = fmean if family.name.endswith("_ratio") else sum
    scale = 100 if name == "kv_cache_utilization_perc" else 1
    alias = Metric(name, f"An alias of {family.name}.", family.type)
    for (suffix, labels), values in series.items():
        alias.add_sample(name + suffix, {**added, **dict(labels)}, scale * merge(values))
    return alias


def _grouped(label: str, value: str) -> str:
    """vLLM counts a 404 as 4xx."""
    return f"{value[0]}xx" if label == "status" and value.isdigit() else value
