"""A mock executor, which sleeps instead of computing, so that a run measures only the host.

`python -m slipstream_bench.targets.mock_executor REPLICAS STEP_SECONDS` serves with it.
"""

import functools
import math
import time
from dataclasses import dataclass
from typing import Any

from slipstream_engine.contract import (
    EngineInfo,
    Limits,
    Logprobs,
    PendingStep,
    StepPlan,
    StepResult,
)
from slipstream_engine.sizes import ceil_div

SLOTS = 16
_CONTEXT = 2048
# As on a chip, a step has a fixed cost. This many tokens double it.
_TOKENS_PER_FIXED_COST = 256
_SHAPE = "llama-3-8b"  # The front end needs some model's config.


def limits_with(slots: int, context: int = _CONTEXT) -> Limits:
    return Limits(
        vocab_size=128_256,
        max_model_len=context,
        max_sequences=slots,
        max_step_tokens=2048,
        max_step_rows=slots,
        max_prefill_beside_decodes=2048,
        page_size=128,
        page_count=slots * ceil_div(context, 128),
    )


class MockExecutor:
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

    def __init__(self, step_seconds: float, slots: int, context: int = _CONTEXT) -> None:
        self.limits = limits_with(slots, context)
        self._step_seconds = step_seconds
        self._busy_until = 0.0

    def execute(self, plan: StepPlan) -> PendingStep:
        tokens = sum(len(span.tokens) for span in plan.spans)
        if tokens:
            cost = self._step_seconds * (1 + tokens / _TOKENS_PER_FIXED_COST)
            self._busy_until = max(self._busy_until, time.monotonic()) + cost
        logprobs = [_logprobs(row.sampling.logprobs) for row in plan.rows]
        return MockStep(self._busy_until, [row.position for row in plan.rows], logprobs)


@functools.cache
def _logprobs(top: int | None) -> Logprobs | None:
    ranked = tuple((1000 + rank, -math.pi * (1 + rank)) for rank in range(top or 0))
    return None if top is None else Logprobs(-math.pi, ranked)


@dataclass(frozen=True)
class MockStep:
    done_at: float
    tokens: list[int]
    logprobs: list[Logprobs | None] | None = None

    def result(self) -> StepResult:
        if (early := self.done_at - time.monotonic()) > 0:
            time.sleep(early)
        return StepResult(self.tokens, self.logprobs or [None] * len(self.tokens))


def main(kind: type[MockExecutor] = MockExecutor) -> None:
    # These are imported late, since each replica's process imports this module.
    import click

    from slipstream_server.cli.command import run_command
    from slipstream_server.config.flags import option_flags
    from slipstream_server.config.options import ServerOptions
    from slipstream_server.launch import server
    from slipstream_server.launch.replicas import Assignment
    from slipstream_server.telemetry.logs import start_logging

    @click.command("mock_executor")
    @click.argument("replicas", type=int)
    @click.argument("step_seconds", type=float)
    @click.option("--slots", type=int, default=SLOTS)
    @click.option("--context", type=int, default=_CONTEXT)
    @click.option("--model", default=_SHAPE, help="For its tokenizer and its template.")
    @option_flags(ServerOptions)
    def serve(
        replicas: int, step_seconds: float, slots: int, context: int, model: str, **given: Any
    ) -> None:
        executor = functools.partial(kind, step_seconds, slots, context)
        options = ServerOptions(**given)
        start_logging(options.log_format)
        server.serve(model, options, lambda _: [Assignment(open_executor=executor)] * replicas)

    serve.context_settings = {"default_map": {"port": 0, "grpc_port": 0}}
    run_command(serve)


if __name__ == "__main__":
    # The replicas unpickle the executor by its module's name, which must not be `__main__`.
    from slipstream_bench.targets import mock_executor

    mock_executor.main()
