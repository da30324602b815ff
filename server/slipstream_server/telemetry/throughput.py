"""Each replica's recent speed, for the log and the metrics."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from slipstream_server.routing.replica_client import Replica

log = logging.getLogger(__name__)


class Speed(NamedTuple):
    """In tokens a second for each chip."""

    prefill: float = 0
    output: float = 0


class Throughput:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.speeds = [Speed()] * len(replicas)  # Over the last whole interval.
        self._replicas = replicas

    async def run(self, interval: float) -> None:
        while True:
            then, before = time.monotonic(), [replica.stats for replica in self._replicas]
            await asyncio.sleep(interval)
            seconds, was_idle = time.monotonic() - then, not any(map(any, self.speeds))
            self.speeds = [  # A restarted replica counts from zero again.
                Speed(
                    max(0, now.stats.prefill_tokens - old.prefill_tokens)
                    / seconds
                    / now.info.chips,
                    max(0, now.stats.output_tokens - old.output_tokens) / seconds / now.info.chips,
                )
                for old, now in zip(before, self._replicas, strict=True)
            ]
            # An idle server says so once.
            if not was_idle or any(map(any, self.speeds)) or any(x.running for x in before):
                self._log()

    def _log(self) -> None:
        for index, (replica, speed) in enumerate(zip(self._replicas, self.speeds, strict=True)):
            log.info(
                "Replica %d: %.1f output and %.1f prefill tokens/s per chip, "
                "%d running, %d waiting, cache %.0f%%",
                index,
                speed.output,
                speed.prefill,
                replica.stats.running,
                replica.stats.waiting,
                100 * replica.stats.pages_in_use / replica.limits.page_count,
            )
