"""Reads each replica's state for the metrics, and logs its recent speed."""

import asyncio
import logging
import time
from typing import NamedTuple, get_args

from slipstream_engine.contract import Fallback
from slipstream_server.routing.router import Router
from slipstream_server.telemetry.metrics import ReplicaMetrics

log = logging.getLogger(__name__)


class _Speed(NamedTuple):
    """In tokens a second for each chip."""

    prefill: float = 0
    output: float = 0


class ReplicaMonitor:
    def __init__(self, router: Router) -> None:
        self._router, self._replicas = router, router.replicas
        self._speeds = [_Speed()] * len(router.replicas)  # Over the last whole interval.

    def read(self) -> list[ReplicaMetrics]:
        work = self._router.balancer.outstanding_work()
        return [
            ReplicaMetrics(
                replica_up=int(replica.is_up),
                requests_running=replica.stats.running,
                requests_waiting=replica.stats.waiting,
                kv_cache_usage_ratio=replica.stats.pages_in_use / replica.limits.page_count,
                slot_usage_ratio=replica.stats.running / replica.limits.max_sequences,
                outstanding_tokens=tokens,
                prefill_tokens_per_second_per_chip=speed.prefill,
                output_tokens_per_second_per_chip=speed.output,
                program_faults=len(replica.info.program_faults),
                fallback={kind: int(kind in replica.info.fallbacks) for kind in get_args(Fallback)},
                replica_restarts=replica.restarts,
                steps=replica.stats.steps,
                prefill_tokens=replica.stats.prefill_tokens,
                generated_tokens=replica.stats.generated_tokens,
                preemptions=replica.stats.preemptions,
                prefix_cache_queries=replica.stats.prefix_query_tokens,
                prefix_cache_hits=replica.stats.prefix_hit_tokens,
                spec_decode_drafts=replica.stats.speculation.drafts,
                spec_decode_draft_tokens=replica.stats.speculation.draft_tokens,
                spec_decode_accepted_tokens=sum(replica.stats.speculation.accepted_by_position),
                spec_decode_accepted_tokens_per_position={
                    str(position): count
                    for position, count in enumerate(replica.stats.speculation.accepted_by_position)
                },
            )
            for replica, speed, tokens in zip(self._replicas, self._speeds, work, strict=True)
        ]

    async def run(self, interval: float, *, quiet: bool = False) -> None:
        while True:
            then, before = time.monotonic(), [replica.stats for replica in self._replicas]
            await asyncio.sleep(interval)
            seconds, was_idle = time.monotonic() - then, not any(map(any, self._speeds))
            for index, (old, replica) in enumerate(zip(before, self._replicas, strict=True)):
                # A restarted replica counts from zero again, so a difference may be negative.
                prefill = max(0, replica.stats.prefill_tokens - old.prefill_tokens)
                output = max(0, replica.stats.generated_tokens - old.generated_tokens)
                chip_seconds = seconds * replica.info.chips
                self._speeds[index] = _Speed(prefill / chip_seconds, output / chip_seconds)
            # A server that has become idle logs one more line, and then stays quiet.
            is_busy = any(map(any, self._speeds)) or any(x.running for x in before)
            if (is_busy or not was_idle) and not quiet:
                self._log()

    def _log(self) -> None:
        for index, replica in enumerate(self.read()):
            log.info(
                "Replica %d: %.1f output and %.1f prefill tokens/s per chip, "
                "%d running, %d waiting, cache %.0f%%",
                index,
                replica.output_tokens_per_second_per_chip,
                replica.prefill_tokens_per_second_per_chip,
                replica.requests_running,
                replica.requests_waiting,
                100 * replica.kv_cache_usage_ratio,
            )
