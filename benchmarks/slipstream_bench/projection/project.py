"""From an engine's prices and a workload to a projected result."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from slipstream_bench.engines import Engine, facts_of
from slipstream_bench.load.prompts import Content, Conversation, encoder, make_prompts
from slipstream_bench.load.workload import Workload
from slipstream_bench.pricing import Prices
from slipstream_bench.projection.host_costs import host_costs
from slipstream_bench.projection.simulation import Deployment, simulate
from slipstream_bench.results.doubts import BEATEN_ROOFLINE, doubts_of
from slipstream_bench.results.records import Outcome, Projection, StepResult, public_workload
from slipstream_bench.steps.fitted import FittedPrices
from slipstream_engine.contract import Limits
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import Hardware
from slipstream_server.options import default_front_ends


@dataclass(frozen=True, kw_only=True)
class Projector:
    label: str
    model_id: str
    hardware: str
    chips: int
    facts: dict[str, Any]
    prices: Prices | FittedPrices
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)  # Of the prices.

    @classmethod
    def from_compiler(cls, engine: Engine, hardware: Hardware) -> "Projector":
        layout, info, prices = engine.planned_on(hardware)
        facts = facts_of(info, layout.memory.limits, layout.replicas)
        return cls(
            label=engine.label,
            model_id=engine.public_name,
            hardware=hardware.name,
            chips=layout.replicas * info.chips,
            facts=facts
            | {
                "prefix_caching": engine.flags.get("enable_prefix_caching", True),
                "front_ends": default_front_ends(layout.replicas * info.chips),
            },
            prices=prices,
        )

    @classmethod
    def from_steps(cls, timed: StepResult) -> "Projector":
        if timed.compiler:
            raise SetupError("these steps were priced, and not timed; project from the model")
        return cls(
            label=timed.label,
            model_id=timed.model_id,
            hardware=timed.server["platform"],
            chips=timed.chips,
            facts=timed.server,
            prices=FittedPrices(timed, _limits(timed.server)),
            # The roofline has no part in the prices.
            doubts={
                name: f"of the steps that it is fitted to, {doubt}"
                for name, doubt in doubts_of(timed).items()
                if name != BEATEN_ROOFLINE
            },
        )

    def project(self, workload: Workload) -> Projection:
        limits, load = _limits(self.facts), workload.on(self.chips)
        chats, _, doubts = make_prompts(load, limits.vocab_size, room=limits.max_model_len)
        if load.dataset:
            if not load.tokenizer:
                raise SetupError("a projection over a data set needs --tokenizer")
            encode = encoder(load.tokenizer)
            chats = [_in_ids(chat, encode) for chat in chats]
        deployment = Deployment(
            replicas=self.facts["replicas"],
            limits=limits,
            host=host_costs(limits),
            price=self.prices.step,
            prefix_caching=self.facts.get("prefix_caching", True),
        )
        run, halved = simulate(deployment, load, chats), None
        front_end_seconds = run.output_tokens * deployment.host.front_end_per_token
        front_end_seconds /= self.facts.get("front_ends", 1)

        def outcome(replicas_seconds: float) -> Outcome:
            seconds = max(replicas_seconds, front_end_seconds)
            return Outcome(
                output_throughput=run.output_tokens / seconds,
                total_token_throughput=(run.input_tokens + run.output_tokens) / seconds,
                replicas_output_throughput=run.output_tokens / replicas_seconds,
            )

        if self.prices.compiler:
            slower = functools.partial(self.prices.step, efficiency=0.5)
            halved = simulate(dataclasses.replace(deployment, price=slower), load, chats)
        return Projection(
            label=self.label,
            model_id=self.model_id,
            doubts=self.doubts | doubts,
            chips=self.chips,
            server=self.facts,
            workload=public_workload(workload),
            hardware=self.hardware,
            compiler=self.prices.compiler,
            host=deployment.host,
            projected=outcome(run.duration),
            halved=halved and outcome(halved.duration),
            total_input_tokens=run.input_tokens,
            total_output_tokens=run.output_tokens,
            steps=run.steps,
            preemptions=run.preemptions,
            seconds=run.seconds,
        )


def _limits(facts: dict[str, Any]) -> Limits:
    try:
        return msgspec.convert(facts, Limits)
    except msgspec.ValidationError as error:
        raise SetupError(f"the steps' result lacks the engine's limits: {error}") from error


def _in_ids(chat: Conversation, encode: Callable[[str], list[int]]) -> Conversation:
    def ids(text: Content) -> list[int]:
        return encode(str(text))

    turns = tuple(turn._replace(content=ids(turn.content)) for turn in chat.turns)
    return chat._replace(system=ids(chat.system), turns=turns)
