"""The gauges by which gateways send a request to a server that has its LoRA adapter."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric


class LoraUse(NamedTuple):
    """Of all the replicas together. The lists have adapters' names."""

    slots: int
    running: Sequence[str]
    waiting: Sequence[str]
    on_device: Sequence[str]


def lora_gauges(use: LoraUse, server_id: str) -> Iterator[Metric]:
    """They are made at each scrape, so each has one series, whose value is the time."""
    running, waiting, on_device = map(",".join, (use.running, use.waiting, use.on_device))
    for name, meaning, labels in (
        (
            "vllm:lora_requests_info",
            "The adapters whose requests run, and those whose requests wait for a slot.",
            {"running_lora_adapters": running, "waiting_lora_adapters": waiting},
        ),
        (
            "lora_request_info",
            "The adapters on the devices.",
            {"id": server_id, "running_lora_adapters": on_device},
        ),
    ):
        gauge = Metric(name, meaning, "gauge")
        gauge.add_sample(name, {"max_lora": str(use.slots), **labels}, time.time())
        yield gauge
