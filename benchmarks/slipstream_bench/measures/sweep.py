"""Runs one workload at rising loads, and finds the highest that keeps within latency limits."""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from slipstream_bench.load.generator import EARLIER_TURN
from slipstream_bench.load.workload import Workload
from slipstream_bench.results.pace import FELL_BEHIND
from slipstream_bench.results.records import LoadResult

log = logging.getLogger(__name__)

ATTAINMENT = 0.99  # The share of requests that must keep within the limits.

_REFINEMENTS = 3  # Extra points, which bisect the gap between a pass and a failure.
_LEAST_PROMPTS = 16
_PROMPTS_PER_CLIENT = 4
_SECONDS_OF_ARRIVALS = 30
# A working server reports overload with these. Other failures may be unrelated to the load.
_OVERLOAD = {"HTTP 429", "RESOURCE_EXHAUSTED", EARLIER_TURN}


def gives_verdict(result: LoadResult) -> bool:
    return not (result.cut_short or result.wrong_length) and result.failures.keys() <= _OVERLOAD


@dataclass(frozen=True, kw_only=True)
class Sweep:
    over: Literal["concurrency", "rate"]
    loads: Sequence[float]
    num_prompts: int | None = None  # None grows with the load.
    attainment: float = ATTAINMENT

    def load_of(self, result: LoadResult) -> float:
        load = result.workload
        return (load.request_rate if self.over == "rate" else load.max_concurrency) or 0

    def passes(self, result: LoadResult) -> bool:
        good, sent = result.good_requests or 0, result.completed + result.failed
        # A backlog grows past any limit, if the run is long enough.
        return good >= self.attainment * sent and FELL_BEHIND not in result.doubts

    def bounds(self, results: Sequence[LoadResult]) -> tuple[LoadResult | None, LoadResult | None]:
        """Returns the highest load that passed below the first failure, and that failure. The
        search stops at a point that gives no verdict."""
        best = None
        for result in itertools.takewhile(gives_verdict, sorted(results, key=self.load_of)):
            if not self.passes(result):
                return best, result
            best = result
        return best, None

    def run(
        self, workload: Workload, measure: Callable[[Workload], LoadResult]
    ) -> Generator[LoadResult, None, None]:
        results: list[LoadResult] = []

        def point(load: float) -> LoadResult:
            results.append(result := measure(self._at(workload, load)))
            log.info("At a %s of %g: %.1f tokens/s", self.over, load, result.output_throughput)
            return result

        yield from map(point, sorted(set(self.loads)))
        for _ in range(_REFINEMENTS if workload.goodput else 0):
            passed, failed = self.bounds(results)
            if passed is None or failed is None:
                return
            middle = (self.load_of(passed) + self.load_of(failed)) / 2
            if self.over == "concurrency" and (middle := int(middle)) == self.load_of(passed):
                return
            yield point(middle)

    def _at(self, workload: Workload, load: float) -> Workload:
        by_rate = self.over == "rate"
        enough = math.ceil(load * (_SECONDS_OF_ARRIVALS if by_rate else _PROMPTS_PER_CLIENT))
        return msgspec.structs.replace(
            workload.reseeded(load),
            num_prompts=self.num_prompts or max(_LEAST_PROMPTS, enough),
            per_chip=False,
            request_rate=load if by_rate else None,
            max_concurrency=None if by_rate else int(load),
        )
