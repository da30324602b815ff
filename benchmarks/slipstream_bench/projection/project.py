"""Projects a result from an engine's step prices and a workload."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from slipstream_bench.common.progress import progress_bar
from slipstream_bench.load.prompts import Conversation, Prompts, encoder, make_prompts
from slipstream_bench.load.workload import Latency, Workload
from slipstream_bench.measures.steps.fitted import FittedPrices
from slipstream_bench.projection.adapters import fetch_for
from slipstream_bench.projection.answers import assumption, check_acceptance
from slipstream_bench.projection.dispatch import CallShape
from slipstream_bench.projection.host_costs import host_costs
from slipstream_bench.projection.simulation import Deployment, Simulated, Timing, simulate
from slipstream_bench.results.doubts import BEATEN_ROOFLINE, doubts_of
from slipstream_bench.results.figures import cost_of_a_million, latency_figures
from slipstream_bench.results.pace import Pace, pace_doubts
from slipstream_bench.results.records import (
    COST_MODEL,
    Drafting,
    Outcome,
    Projection,
    StepsResult,
    public_name,
    public_workload,
)
from slipstream_bench.targets.engines import EngineSpec, facts_of
from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.hardware import Hardware
from slipstream_server.config.options import default_front_ends


@dataclass(frozen=True, kw_only=True)
class Projector:
    label: str
    model_id: str
    hardware: str
    chips: int
    facts: dict[str, Any]
    prices: CostModel | FittedPrices
    call: CallShape | None = None  # This is None for timed steps, which include JAX's dispatch.
    draft_call: CallShape | None = None
    default_sampling: Sampling = dataclasses.field(default_factory=Sampling)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)  # About the prices.
    drafter: str | None = None
    acceptance: float | None = None
    adapters: tuple[str, ...] = ()  # As in `Target`.

    @classmethod
    def on_tpu(
        cls, engine: EngineSpec, hardware: Hardware, acceptance: float | None = None
    ) -> "Projector":
        asked = engine.options.speculative_config
        check_acceptance(bool(asked), acceptance)
        layout, info, costs = engine.planned_on(hardware)
        chips = layout.replicas * info.chips
        facts = facts_of(info, layout.memory.limits, layout.replicas)
        facts["prefix_caching"] = engine.flags.get("enable_prefix_caching", True)
        facts["front_ends"] = default_front_ends(chips)
        return cls(
            label=engine.label,
            model_id=engine.public_name,
            hardware=hardware.name,
            chips=chips,
            facts=facts,
            prices=costs,
            call=CallShape.of(costs.work, hardware),
            draft_call=CallShape.of(costs.draft.work, hardware) if costs.draft else None,
            default_sampling=engine.default_sampling,
            doubts=costs.unsupported_prices,
            drafter=public_name(asked.draft_model or "ngram") if asked else None,
            acceptance=acceptance,
        )

    @classmethod
    def from_steps(cls, timed: StepsResult) -> "Projector":
        if timed.priced_by:
            raise SetupError("these steps were priced, and not timed; project from the model")
        if timed.server.get("speculation"):
            raise SetupError("no timed step drafts; time the steps without --speculative-config")
        return cls(
            label=timed.label,
            model_id=timed.model_id,
            hardware=timed.server["platform"],
            chips=timed.chips,
            facts=timed.server,
            prices=FittedPrices(timed, _limits(timed.server)),
            # The fitted prices do not depend on the roofline, so its doubt is dropped.
            doubts={
                name: f"of the steps that it is fitted to, {doubt}"
                for name, doubt in doubts_of(timed).items()
                if name != BEATEN_ROOFLINE
            },
        )

    def project(self, workload: Workload, price: float | None = None) -> Projection:
        """`price` is the price of a chip-hour."""
        limits, load = _limits(self.facts), workload.on(self.chips)
        load = msgspec.structs.replace(load, lora_modules=load.lora_modules or self.adapters)
        chats, _, doubts = prompts_in_ids(load, limits.vocab_size, limits.max_model_len)
        deployment = Deployment(
            replicas=self.facts["replicas"],
            limits=limits,
            host=host_costs(limits, self.call, self.draft_call),
            price=self.prices.step,
            prefix_caching=self.facts.get("prefix_caching", True),
            default_sampling=self.default_sampling,
            acceptance=self.acceptance,
            fetch_adapter=fetch_for(load, self.prices),
        )
        with progress_bar("Projecting") as progress:
            run, halved = simulate(deployment, load, chats, progress), None
        if isinstance(self.prices, CostModel):
            slower = dataclasses.replace(deployment, price=self.prices.at_efficiency(0.5).step)
            with progress_bar("Projecting with the efficiencies halved") as progress:
                halved = simulate(slower, load, chats, progress)
        front_ends = deployment.host.front_end(len(run.timings), run.output_tokens)
        front_ends /= self.facts.get("front_ends", 1)

        def outcome(run: Simulated) -> Outcome:
            seconds = max(run.duration, front_ends)
            tokens = run.input_tokens + run.output_tokens
            # Front ends that fall behind add waits which the replicas' clocks do not show.
            timings = run.timings if seconds == run.duration else []
            good = sum(timing.keeps(load.goodput) for timing in timings)
            return Outcome(
                output_throughput=run.output_tokens / seconds,
                total_token_throughput=tokens / seconds,
                replicas_output_throughput=run.output_tokens / run.duration,
                latencies=latencies_of(timings),
                good_requests=good if load.goodput and timings else None,
                cost_per_million_output_tokens=cost_of_a_million(
                    run.output_tokens, seconds, self.chips, price
                ),
                cost_per_million_tokens=cost_of_a_million(tokens, seconds, self.chips, price),
            )

        projected = outcome(run)
        if not projected.latencies:
            doubts["no latencies"] = "the front ends would fall behind, so latencies are not known"
        length = run.output_tokens // len(run.timings)
        paces = (Pace(x.sent, x.ttft, x.tpot or 0, length) for x in run.timings)
        doubts |= pace_doubts(load, len(chats), chats[-1].due, run.duration, paces)
        drafting = None
        if self.drafter and self.acceptance is not None and limits.speculation:
            drafting = Drafting(self.drafter, self.acceptance, run.drafts)
            doubts["assumed acceptance"] = assumption(self.acceptance, limits.speculation)
        return Projection(
            label=self.label,
            model_id=self.model_id,
            doubts=self.doubts | doubts,
            chips=self.chips,
            server=self.facts,
            workload=public_workload(workload),
            hardware=self.hardware,
            priced_by=COST_MODEL if halved else None,
            host=deployment.host,
            price_per_chip_hour=price,
            completed=len(run.timings),
            projected=projected,
            halved=halved and outcome(halved),
            total_input_tokens=run.input_tokens,
            total_output_tokens=run.output_tokens,
            steps=run.steps,
            preemptions=run.preemptions,
            seconds=run.seconds,
            drafting=drafting,
        )


def prompts_in_ids(load: Workload, vocab_size: int, context: int) -> Prompts:
    if load.n > 1:
        raise SetupError(f"a projection has one choice in each request, and n is {load.n}")
    prompts = make_prompts(load, vocab_size, room=context)
    if not any(isinstance(chat.turns[0].content, str) for chat in prompts.chats):
        return prompts
    if not load.tokenizer:
        raise SetupError("a projection over a data set needs --tokenizer")
    encode = encoder(load.tokenizer)
    return prompts._replace(chats=[_in_ids(chat, encode) for chat in prompts.chats])


def latencies_of(timings: Sequence[Timing]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name in get_args(Latency):
        seconds = [x for timing in timings if (x := getattr(timing, name)) is not None]
        figures |= latency_figures(name, seconds)
    return figures


def _limits(facts: dict[str, Any]) -> Limits:
    try:
        return msgspec.convert(facts, Limits)
    except msgspec.ValidationError as error:
        raise SetupError(f"the steps' result lacks the engine's limits: {error}") from error


def _in_ids(chat: Conversation, encode: Callable[[str], list[int]]) -> Conversation:
    if not isinstance(chat.turns[0].content, str):
        return chat
    turns = tuple(turn._replace(content=encode(str(turn.content))) for turn in chat.turns)
    return chat._replace(system=encode(str(chat.system)), turns=turns)
