"""The simulation, against arithmetic that can be done by hand."""

import dataclasses

import pytest

from slipstream_bench.load.prompts import make_prompts
from slipstream_bench.measures.steps.fitted import FittedPrices
from slipstream_bench.measures.steps.shapes import plan_of
from slipstream_bench.projection import project
from slipstream_bench.projection.simulation import IDLE, WAITING, Deployment, simulate
from slipstream_bench.results.records import HostCosts, Step, StepShape, StepsResult
from slipstream_bench.targets.mock_executor import limits_with
from slipstream_engine.contract import Sampling, Windows
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.cost_model import CostModel
from tests.bench.support import workload

LIMITS = limits_with(4)


def host(step=0.0, front_end=0.0):
    return HostCosts(step=step, step_per_sequence=0, front_end_per_token=front_end)


def run(replicas=1, step=0.0, **shape):
    load = workload(**shape)
    deployment = Deployment(
        replicas=replicas, limits=LIMITS, host=host(step), price=lambda plan: {"all": 1.0}
    )
    return simulate(deployment, load, make_prompts(load, None).chats)


def test_a_batch_takes_a_step_for_each_token():
    found = run(num_prompts=4)
    assert (found.duration, found.steps, found.input_tokens, found.output_tokens) == (
        100,
        100,
        32,
        400,
    )


def test_a_step_takes_the_longer_of_host_and_device():
    assert run(step=0.5).duration == 100.5
    slow = run(step=3.0)
    assert slow.duration == 301 and slow.seconds == {"all": 100, WAITING: 201, IDLE: 0}


def test_requests_wait_for_a_slot_a_client_or_their_time():
    assert run(num_prompts=8).duration == pytest.approx(200, abs=1)
    assert run(num_prompts=3, max_concurrency=1).duration == 300
    sparse = run(num_prompts=3, request_rate=1e-6)
    assert sparse.seconds["all"] == 300 and sparse.seconds[IDLE] == pytest.approx(
        sparse.duration - 300
    )


def test_latencies_count_from_when_a_request_is_sent():
    first, *_, last = run(num_prompts=5).timings
    assert first == (0, 1, 1, 100)
    assert last[:3] == pytest.approx((0, 101, 1), abs=1)  # It waited for one of four slots.
    assert first.keeps({"ttft": 1000, "tpot": 1000}) and not last.keeps({"ttft": 50_000})
    assert run(num_prompts=2, max_concurrency=1, output_len=1).timings[1] == (1, 1, None, 1)
    queued = run(num_prompts=2, max_concurrency=1, request_rate=1000).timings[1]
    assert queued.ttft == pytest.approx(101, abs=0.1)


def test_replicas_share_the_work():
    assert run(replicas=8, num_prompts=32).duration == 100


def test_a_turn_sends_its_history():
    assert run(turns=2).input_tokens == 8 + (8 + 100 + 8)


def test_a_request_beyond_the_context_is_refused():
    with pytest.raises(SetupError, match="see --max-model-len"):
        run(input_len=2000)


@pytest.mark.parametrize(("front_end", "speeds"), [(0, (4, 8 / 3)), (0.3, (1 / 0.3, 8 / 3))])
def test_the_front_end_caps_the_total_and_halving_touches_what_is_assumed(
    monkeypatch, front_end, speeds
):
    class Prices(CostModel):
        def __init__(self, efficiency=1.0):
            self.step = lambda plan: {"fixed": 0.5, "assumed": 0.5 / efficiency}
            self.at_efficiency = Prices

    monkeypatch.setattr(project, "host_costs", lambda *_: host(front_end=front_end))
    facts = vars(LIMITS) | {"replicas": 1}
    names = {"label": "a", "model_id": "b", "hardware": "v5e-1"}
    found = project.Projector(**names, chips=1, facts=facts, prices=Prices()).project(
        workload(num_prompts=4)
    )
    assert (found.projected.output_throughput, found.halved.output_throughput) == pytest.approx(
        speeds
    )
    assert found.projected.replicas_output_throughput == 4
    assert found.projected.latencies.get("p99_tpot_ms") == (None if front_end else 1000)
    assert ("no latencies" in found.doubts) == bool(front_end)


def test_fitted_prices_predict_steps_that_were_not_timed():
    def true_ms(shape):
        tokens = shape.sequences * shape.tokens
        return (
            20
            + 2 * max(4, tokens)
            + shape.sequences
            + tokens * (shape.context + shape.tokens / 2) / 500
        )

    def timed(shape):
        times = dict.fromkeys(("median_ms", "min_ms", "max_ms"), true_ms(shape))
        return Step(shape=shape, **times, memory_ms=None, compute_ms=None)

    shapes = [StepShape(n, 1, context) for n in (1, 2, 4, 16, 24) for context in (128, 1024)]
    shapes += [StepShape(1, n, context) for n in (64, 80, 512) for context in (0, 512)]
    result = StepsResult(
        label="", model_id="", temperature=0, top_p=1, peaks=None, steps=tuple(map(timed, shapes))
    )
    prices = FittedPrices(result, LIMITS)
    for shape in (StepShape(3, 1, 500), StepShape(11, 1, 2000), StepShape(1, 200, 900)):
        predicted = sum(prices.step(plan_of(shape, LIMITS, Sampling())).values())
        assert 1000 * predicted == pytest.approx(true_ms(shape), rel=0.01)


def test_the_fit_follows_experts_whose_cost_levels_off():
    def true_ms(shape):
        tokens = shape.sequences * shape.tokens
        return 5 + tokens / 2 + 60 * (1 - 0.75**tokens)

    def timed(shape):
        times = dict.fromkeys(("median_ms", "min_ms", "max_ms"), true_ms(shape))
        return Step(shape=shape, **times, memory_ms=None, compute_ms=None)

    shapes = [StepShape(n, 1, 128) for n in (1, 2, 4, 16, 24)]
    shapes += [StepShape(1, n, context) for n in (64, 80, 512) for context in (0, 512)]
    fields = {"label": "", "model_id": "", "temperature": 0, "top_p": 1, "peaks": None}
    facts = {"experts": 32, "experts_per_token": 8}
    result = StepsResult(**fields, server=facts, steps=tuple(map(timed, shapes)))
    prices = FittedPrices(result, LIMITS)
    for shape in (StepShape(3, 1, 128), StepShape(8, 1, 128), StepShape(1, 200, 0)):
        predicted = sum(prices.step(plan_of(shape, LIMITS, Sampling())).values())
        assert 1000 * predicted == pytest.approx(true_ms(shape), rel=0.01)


def test_the_fit_follows_attention_that_levels_off_at_a_window():
    def true_ms(shape):
        seen = shape.context + (shape.tokens / 2 if shape.tokens > 1 else 1)
        return 5 + shape.sequences * shape.tokens * (1 + (seen + 5 * min(seen, 256)) / 500)

    def timed(shape):
        times = dict.fromkeys(("median_ms", "min_ms", "max_ms"), true_ms(shape))
        return Step(shape=shape, **times, memory_ms=None, compute_ms=None)

    shapes = [StepShape(n, 1, context) for n in (1, 2, 4, 16) for context in (64, 512, 1024)]
    shapes += [StepShape(1, n, context) for n in (64, 80, 512) for context in (0, 512)]
    fields = {"label": "", "model_id": "", "temperature": 0, "top_p": 1, "peaks": None}
    limits = dataclasses.replace(LIMITS, windows=Windows(size=256, groups=5, page_count=None))
    prices = FittedPrices(StepsResult(**fields, steps=tuple(map(timed, shapes))), limits)
    for shape in (StepShape(3, 1, 200), StepShape(11, 1, 8000), StepShape(1, 200, 8000)):
        predicted = sum(prices.step(plan_of(shape, limits, Sampling())).values())
        assert 1000 * predicted == pytest.approx(true_ms(shape), rel=0.01)
