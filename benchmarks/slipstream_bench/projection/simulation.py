"""A discrete-event simulation that runs the real router and scheduler on priced steps."""

import dataclasses
import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slipstream_bench.load.draft_counts import DraftCounts
from slipstream_bench.load.prompts import Conversation
from slipstream_bench.load.workload import Latency, Workload
from slipstream_bench.projection.answers import Answers, answers_for
from slipstream_bench.results.records import HostCosts
from slipstream_bench.targets.mock_executor import MockExecutor
from slipstream_engine.contract import Limits, Sampling, StepPlan, StepResult
from slipstream_engine.errors import SetupError
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.lora_manager import Fetch
from slipstream_server.orchestrator.messages import Adapter, Request, Update
from slipstream_server.routing.balancer import Balancer

WAITING, IDLE = "waiting for the host", "idle"


@dataclass(frozen=True, kw_only=True)
class Deployment:
    replicas: int
    limits: Limits
    host: HostCosts
    price: Callable[[StepPlan], Mapping[str, float]]  # Seconds, by part.
    prefix_caching: bool = True
    # This holds the settings that a workload leaves out.
    default_sampling: Sampling = field(default_factory=Sampling)
    acceptance: float | None = None  # It is required with a drafter.
    fetch_adapter: Fetch | None = None  # It is required if a chat has an adapter.


class Timing(NamedTuple):
    """One request's latencies, in seconds, under the names that `--goodput` uses."""

    sent: float
    ttft: float
    tpot: float | None  # An answer of one token has none.
    e2el: float

    def keeps(self, limits_ms: Mapping[Latency, float]) -> bool:
        return all(1000 * (getattr(self, name) or 0) <= ms for name, ms in limits_ms.items())


class Simulated(NamedTuple):
    duration: float
    timings: list[Timing]  # In the order in which the answers ended.
    input_tokens: int
    output_tokens: int
    steps: int
    preemptions: int
    seconds: dict[str, float]  # The mean replica's time, by activity.
    drafts: DraftCounts


def simulate(
    deployment: Deployment,
    workload: Workload,
    chats: Sequence[Conversation],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Simulated:
    """The conversations must be in token ids."""
    return _Simulation(deployment, workload, chats, progress).run()


class _SimulatedExecutor:
    """Prices each step. Submitting a step and waiting for one move the replica's clock on."""

    info = MockExecutor.info

    def __init__(self, deployment: Deployment, seconds: Counter[str], answers: Answers) -> None:
        self.limits = deployment.limits
        self.now = self._device_free_at = 0.0
        self._deployment, self._seconds, self._answers = deployment, seconds, answers

    def execute(self, plan: StepPlan) -> "_SimulatedStep":
        host, idle_from = self._deployment.host, max(self.now, self._device_free_at)
        # A draft model's step costs the host a whole turn, and a draft token as much as a sequence.
        sequences = max(len(plan.spans), len(plan.rows))
        dispatch = host.draft_dispatch if plan.draft else host.dispatch
        self.now += host.step + dispatch + host.step_per_sequence * sequences
        parts = self._deployment.price(plan)
        self._seconds.update(parts)
        self._seconds.update({WAITING: max(0, self.now - idle_from)})
        self._device_free_at = max(self.now, self._device_free_at) + sum(parts.values())
        return _SimulatedStep(self, self._device_free_at, self._answers.draw(plan))


class _SimulatedStep(NamedTuple):
    executor: _SimulatedExecutor
    done_at: float
    tokens: list[int]

    def result(self) -> StepResult:
        self.executor.now = max(self.executor.now, self.done_at)
        return StepResult(self.tokens, [None] * len(self.tokens))


class _Replica:
    def __init__(self, deployment: Deployment, seconds: Counter[str], answers: Answers) -> None:
        self.executor = _SimulatedExecutor(deployment, seconds, answers)
        self.core = EngineCore(
            self.executor,
            prefix_caching=deployment.prefix_caching,
            fetch_adapter=deployment.fetch_adapter,
        )
        self.inbox: list[Request] = []
        self.awake = False


class _Simulation:
    def __init__(
        self,
        deployment: Deployment,
        workload: Workload,
        chats: Sequence[Conversation],
        progress: Callable[[int, int], None],
    ) -> None:
        limits, caching = deployment.limits, deployment.prefix_caching
        self._deployment, self._chats = deployment, chats
        self._sampling = dataclasses.replace(
            deployment.default_sampling, **workload.sampling_settings
        )
        self._progress, self._requests = progress, sum(len(chat.turns) for chat in chats)
        self._balancer = Balancer(
            deployment.replicas, limits, queue=len(chats), prefix_caching=caching
        )
        self._seconds: Counter[str] = Counter()
        self._answers = answers_for(limits, deployment.acceptance)
        self._replicas = [
            _Replica(deployment, self._seconds, self._answers) for _ in range(deployment.replicas)
        ]
        self._free_clients = workload.max_concurrency or len(chats)
        self._has_rate = workload.request_rate is not None
        self._due: deque[Conversation] = deque()
        # For each request in flight: its chat's remaining turns, and when it was sent.
        self._open: dict[int, tuple[Request, Conversation, float]] = {}
        # An activity is a generator of the times at which it resumes. Ties keep their order.
        self._agenda: list[tuple[float, int, Iterator[float]]] = []
        self._numbers = itertools.count()
        self._now = self._last_answer = 0.0
        self._inputs = 0
        self._first_token: dict[int, float] = {}
        self._timings: list[Timing] = []

    def run(self) -> Simulated:
        self._resume(self._arrivals(), 0)
        while self._agenda:
            self._now, _, activity = heapq.heappop(self._agenda)
            if (then := next(activity, None)) is not None:
                self._resume(activity, then)
        stats = [replica.core.stats() for replica in self._replicas]
        seconds = {part: total / len(stats) for part, total in self._seconds.items()}
        return Simulated(
            duration=self._last_answer,
            timings=self._timings,
            input_tokens=self._inputs,
            output_tokens=sum(each.generated_tokens for each in stats),
            steps=sum(each.steps for each in stats),
            preemptions=sum(each.preemptions for each in stats),
            seconds=seconds | {IDLE: max(0, self._last_answer - sum(seconds.values()))},
            drafts=DraftCounts(
                num_drafts=sum(each.speculation.drafts for each in stats),
                num_draft_tokens=sum(each.speculation.draft_tokens for each in stats),
                num_accepted_tokens=sum(sum(x.speculation.accepted_by_position) for x in stats),
            ),
        )

    def _resume(self, activity: Iterator[float], at: float) -> None:
        heapq.heappush(self._agenda, (at, next(self._numbers), activity))

    def _arrivals(self) -> Iterator[float]:
        for chat in self._chats:
            if chat.due > self._now:
                yield chat.due
            self._due.append(chat)
            self._start_due()

    def _start_due(self) -> None:
        while self._due and self._free_clients:
            self._free_clients -= 1
            chat = self._due.popleft()
            # As in `run`, a request that arrives at a rate is timed through its wait for a client.
            sent = chat.due if self._has_rate else self._now
            self._send(tuple(map(int, chat.system)), chat, sent)

    def _send(self, history: tuple[int, ...], chat: Conversation, sent: float) -> None:
        content, output_len = chat.turns[0]
        prompt, longest = (*history, *map(int, content)), self._deployment.limits.max_model_len
        if len(prompt) + output_len > longest:
            raise SetupError(
                f"a request of {len(prompt)} + {output_len} tokens is longer than the context "
                f"of {longest}; see --max-model-len"
            )
        request = Request(
            id=next(self._numbers),
            prompt=prompt,
            max_tokens=output_len,
            sampling=self._sampling,
            adapter=Adapter(name, name, name) if (name := chat.adapter) else None,
        )
        request = self._answers.begin(request)
        self._open[request.id] = request, chat._replace(turns=chat.turns[1:]), sent
        self._inputs += len(prompt)
        replica = self._replicas[index := self._balancer.place([request])]
        replica.inbox.append(request)
        if not replica.awake:
            replica.awake = True
            self._resume(self._serve(index), self._now)

    def _serve(self, index: int) -> Iterator[float]:
        replica = self._replicas[index]
        while replica.inbox or not replica.core.is_idle:
            for request in replica.inbox:
                replica.core.add(request)
            replica.inbox.clear()
            replica.executor.now = self._now
            updates = replica.core.turn()
            yield replica.executor.now
            if lora := replica.core.lora:
                self._balancer.note_adapters(index, lora.stats().on_device)
            self._deliver(updates)
        replica.awake = False

    def _deliver(self, updates: list[Update]) -> None:
        self._balancer.record(updates)
        for update in updates:
            self._first_token.setdefault(update.request_id, self._now)
            if update.finish:
                self._finish(*self._open.pop(update.request_id))

    def _finish(self, request: Request, chat: Conversation, sent: float) -> None:
        first, gaps = self._first_token.pop(request.id), request.max_tokens - 1
        per_token = (self._now - first) / gaps if gaps else None
        self._timings.append(Timing(sent, first - sent, per_token, self._now - sent))
        self._last_answer = self._now
        self._progress(len(self._timings), self._requests)
        self._resume(self._next_turn(request, chat), self._now)

    def _next_turn(self, answered: Request, chat: Conversation) -> Iterator[float]:
        """A client's next request comes after the replica has begun to plan its next step."""
        yield self._now
        answer = self._answers.end(answered)
        if chat.turns:
            self._send(answered.prompt + answer, chat, self._now)
        else:
            self._free_clients += 1
            self._start_due()
