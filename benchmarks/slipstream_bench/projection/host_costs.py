"""Measures the host's overhead: for each step of a replica, and in the front end."""

import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Sequence

from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.load import measure_in_full
from slipstream_bench.projection.dispatch import CallShape, dispatch_seconds
from slipstream_bench.results.records import HostCosts
from slipstream_bench.targets import servers
from slipstream_bench.targets.mock_executor import MockExecutor, MockStep
from slipstream_engine.contract import CacheCounts, Limits, PendingStep, Sampling, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_server.config.options import ServerOptions
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Request, Stats, Update
from slipstream_server.processes.channel import encode
from slipstream_server.replica import wire

log = logging.getLogger(__name__)

_PROMPT, _ANSWER = 128, 128
_FEW, _MANY = 16, 256
# These steps are slow enough that each token is sent as its own event, which is the worst case.
_STREAMS, _STEP_MS = 64, 20
_LONG_ANSWERS = Workload(num_prompts=_STREAMS, input_len=_PROMPT, output_len=2 * _ANSWER)
_ONE_TOKEN_ANSWERS = Workload(
    num_prompts=512, max_concurrency=_FEW, input_len=_PROMPT, output_len=1, seed=1
)


@functools.cache
def host_costs(
    limits: Limits, call: CallShape | None, draft_call: CallShape | None = None
) -> HostCosts:
    """Without a `call`, the steps' prices must include JAX's dispatch."""
    few, many = (loop_seconds(limits, count) for count in (_FEW, _MANY))
    each = max(0, (many - few) / (_MANY - _FEW))
    each_token, each_request = _http_seconds()
    return HostCosts(
        step=max(0, few - each * _FEW),
        step_per_sequence=each,
        dispatch=dispatch_seconds(call) if call else 0,
        draft_dispatch=dispatch_seconds(draft_call) if draft_call else 0,
        front_end_per_request=each_request,
        front_end_per_token=each_token,
    )


class _PackingExecutor:
    """Prepares each step's inputs as the engine does, and answers at once."""

    info = MockExecutor.info

    def __init__(self, limits: Limits) -> None:
        from slipstream_engine.runtime import batch  # Late, since it imports JAX.

        self.limits, self._batch = limits, batch

    def execute(self, plan: StepPlan) -> PendingStep:
        self._batch.pack_forward(plan, self.limits, sum(len(span.tokens) for span in plan.spans))
        if plan.rows and not self._batch.needs_processors(plan):
            self._batch.pack_sample(plan, self.limits, len(plan.rows))
        return MockStep(0, [1] * len(plan.rows))


def loop_seconds(limits: Limits, sequences: int) -> float:
    """Returns the mean time of a turn of the real loop, including the encoding of its outputs."""
    from slipstream_engine.planning.cache_size import with_pools  # Late, since it imports JAX.

    roomy = dataclasses.replace(
        limits,
        max_model_len=max(limits.max_model_len, _PROMPT + _ANSWER),
        max_sequences=max(limits.max_sequences, sequences),
        max_step_rows=sequences,
        max_step_tokens=sequences * _PROMPT,
        speculation=None,
    )
    # Beside its own, each sequence has a spare page in every group and a state for its prefix.
    each = zip(roomy.needs(_PROMPT + _ANSWER, _PROMPT), roomy.needs(1), strict=True)
    roomy = with_pools(roomy, CacheCounts(*(sequences * sum(pair) for pair in each)))
    orchestrator, times = Orchestrator(_PackingExecutor(roomy), ServerOptions()), []

    def send(updates: list[Update], stats: Stats) -> None:
        encode(wire.Outputs(updates, stats))
        if updates:
            times.append(time.perf_counter())
        if not stats.running:
            orchestrator.stop()

    orchestrator.submit(
        [
            Request(id=index, prompt=(index,) * _PROMPT, max_tokens=_ANSWER, sampling=Sampling())
            for index in range(sequences)
        ]
    )
    gc.freeze()  # As a replica does.
    orchestrator.run(send)
    gc.unfreeze()
    return (times[-1] - times[0]) / (len(times) - 1)


@functools.cache
def _http_seconds() -> list[float]:
    """Returns the front end's CPU time for a token, and for a request."""
    log.info("Measuring the front end's CPU time")
    return _event_seconds([_LONG_ANSWERS, _ONE_TOKEN_ANSWERS], over_grpc=False)


def event_seconds(*, over_grpc: bool = False) -> float:
    """Returns the front end's CPU time for an event, with its share of the request's cost."""
    return _event_seconds([_LONG_ANSWERS], over_grpc)[0]


def _event_seconds(workloads: Sequence[Workload], over_grpc: bool) -> list[float]:
    launch, address = servers.mock_executor(1, _STEP_MS, _STREAMS).with_grpc()
    with servers.started(launch, "the front end") as target:
        if over_grpc:
            target = dataclasses.replace(target, url=f"grpc://{address}")
        results = [measure_in_full(target, workload) for workload in workloads]
    if not all(x.front_end_cpu_seconds and x.total_events for x in results):
        raise SetupError("the front end's CPU time could not be measured")
    return [(x.front_end_cpu_seconds or 0) / (x.total_events or 1) for x in results]
