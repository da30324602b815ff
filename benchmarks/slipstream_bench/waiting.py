"""An executor that computes nothing and only waits, so that a run measures the host's path.

`python -m slipstream_bench.waiting REPLICAS STEP_SECONDS` serves with it.
"""

import argparse
import functools
import time
from dataclasses import dataclass

from slipstream_engine.contract import EngineInfo, Limits, Masks, PendingStep, StepPlan, StepResult

SLOTS = 16
# As on a chip, a step has a fixed cost, and this many tokens cost as much again.
_TOKENS_PER_FIXED_COST = 256
_SHAPE = "llama-3-8b"  # For the front end, which wants a config.


def limits_with(slots: int) -> Limits:
    return Limits(
        vocab_size=128_256,
        max_model_len=2048,
        max_sequences=slots,
        max_step_tokens=2048,
        max_step_rows=slots,
        max_prefill_beside_decodes=2048,
        page_size=128,
        page_count=slots * 16,
    )


class WaitingExecutor:
    info = EngineInfo(
        platform="none",
        device="an executor that only waits",
        chips=1,
        dtype="none",
        quantization="none",
        kv_cache_dtype="none",
        dummy_weights=True,
        kernels="no",
        weight_bytes=0,
        cache_bytes=0,
    )

    def __init__(self, step_seconds: float, slots: int) -> None:
        self.limits = limits_with(slots)
        self._step_seconds = step_seconds
        self._busy_until = 0.0

    def forward(self, plan: StepPlan) -> None:
        tokens = sum(len(span.tokens) for span in plan.spans)
        cost = self._step_seconds * (1 + tokens / _TOKENS_PER_FIXED_COST)
        self._busy_until = max(self._busy_until, time.monotonic()) + cost

    def sample(self, plan: StepPlan, masks: Masks | None = None) -> PendingStep:
        return WaitingStep(self._busy_until, [row.position for row in plan.rows])


@dataclass(frozen=True)
class WaitingStep:
    done_at: float
    tokens: list[int]

    def result(self) -> StepResult:
        if (early := self.done_at - time.monotonic()) > 0:
            time.sleep(early)
        return StepResult(self.tokens, [None] * len(self.tokens))


def main() -> None:
    # Late, since each replica's process imports this module.
    from slipstream_engine.progress import log_to_stderr
    from slipstream_server import launch
    from slipstream_server.options import ServerOptions
    from slipstream_server.replicas.supervisor import Assignment

    parser = argparse.ArgumentParser()
    parser.add_argument("replicas", type=int)
    parser.add_argument("step_seconds", type=float)
    parser.add_argument("--slots", type=int, default=SLOTS)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--grpc-port", type=int, default=0)
    parser.add_argument("--api-server-count", type=int)
    flags = parser.parse_args()
    executor = functools.partial(WaitingExecutor, flags.step_seconds, flags.slots)
    assignments = [Assignment(open_executor=executor)] * flags.replicas
    log_to_stderr()
    options = ServerOptions(
        port=flags.port, grpc_port=flags.grpc_port, api_server_count=flags.api_server_count
    )
    launch.serve(_SHAPE, options, lambda _: assignments)


if __name__ == "__main__":
    from slipstream_bench import waiting  # Under a name that the replicas can import.

    waiting.main()
