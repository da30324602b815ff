"""Our metrics again, under the names that tools made for vLLM and JetStream read."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator, Mapping
from statistics import fmean

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

# Counters are named without the `_total` that the format adds.
_ALIASES = {
    "requests_running": ["vllm:num_requests_running"],
    "requests_waiting": ["vllm:num_requests_waiting", "jetstream_prefill_backlog_size"],
    "kv_cache_usage_ratio": ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
    "slot_usage_ratio": ["jetstream_slots_used_percentage"],  # Like those, from 0 to 1.
    "kv_cache_info": ["vllm:cache_config_info"],
    "model_load_seconds": ["jetstream_model_load_time"],
    "start_up_seconds": ["jetstream_server_startup_latency"],
    "requests": ["vllm:request_success", "jetstream_request_success_count"],
    "prompt_tokens": ["vllm:prompt_tokens"],
    "generated_tokens": ["vllm:generation_tokens"],
    "preemptions": ["vllm:num_preemptions"],
    "prefix_cache_queries": ["vllm:prefix_cache_queries"],
    "prefix_cache_hits": ["vllm:prefix_cache_hits"],
    "queue_seconds": ["vllm:request_queue_time_seconds", "jetstream_queue_duration"],
    "time_to_first_token_seconds": [
        "vllm:time_to_first_token_seconds",
        "jetstream_time_to_first_token",
    ],
    "time_per_output_token_seconds": [
        "vllm:request_time_per_output_token_seconds",
        "jetstream_time_per_output_token",
    ],
    "request_duration_seconds": ["vllm:e2e_request_latency_seconds", "jetstream_time_per_request"],
    "prompt_length_tokens": ["vllm:request_prompt_tokens", "jetstream_request_input_length"],
    "output_length_tokens": ["vllm:request_generation_tokens", "jetstream_request_output_length"],
}
# What they call our labels. Any other is merged away: a gateway reads one series for a server.
_JETSTREAM_LABELS = {"le": "le"}
_VLLM_LABELS = {
    "le": "le",
    "finish_reason": "finished_reason",
    "page_size": "block_size",
    "page_count": "num_gpu_blocks",
}


def without_path(model: str) -> str:
    """A hub's or a preset's name stays, since gateways route on it. A scraper needs no key, so it
    gets no part of a path."""
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and not os.path.exists(model)
    return model if is_name else "unnamed"


def _server_id() -> str:
    """JetStream's is this variable, which a container sets to its own name. Elsewhere a host's
    name may say whose machine it is, so a hash of it tells the servers apart."""
    hashed = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:12]
    return os.environ.get("HOSTNAME") or hashed


class WithAliases(Collector):
    """Works at each scrape, so that nothing is counted twice and an alias is never stale."""

    def __init__(self, own: Collector, model_name: str) -> None:
        self._own = own
        self._vllm = _VLLM_LABELS, {"model_name": model_name}
        self._jetstream = _JETSTREAM_LABELS, {"id": _server_id()}

    def collect(self) -> Iterator[Metric]:
        for family in self._own.collect():
            # In the text format, each time of creation would be a gauge of its own.
            family.samples = [x for x in family.samples if not x.name.endswith("_created")]
            yield family
            for name in _ALIASES.get(family.name.removeprefix("slipstream_"), ()):
                style = self._vllm if name.startswith("vllm:") else self._jetstream
                yield _alias(family, name, *style)


def _alias(family: Metric, name: str, kept: Mapping[str, str], added: Mapping[str, str]) -> Metric:
    series: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    for sample in family.samples:
        if "finish_reason" not in kept and sample.labels.get("finish_reason") in ("abort", "error"):
            continue  # With no label to tell them apart, these would pass for successes.
        labels = tuple((kept[key], value) for key, value in sample.labels.items() if key in kept)
        series.setdefault((sample.name.removeprefix(family.name), labels), []).append(sample.value)
    merge = fmean if family.name.endswith("_ratio") else sum
    alias = Metric(name, f"An alias of {family.name}.", family.type)
    for (suffix, labels), values in series.items():
        alias.add_sample(name + suffix, {**added, **dict(labels)}, merge(values))
    return alias
