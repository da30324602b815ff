"""Projections with a drafter, against the arithmetic of a stated acceptance."""

import dataclasses
import functools

import msgspec
import pytest

from slipstream_bench.commands.reproduce import projected
from slipstream_bench.load.prompts import make_prompts
from slipstream_bench.projection import project
from slipstream_bench.projection.simulation import Deployment, simulate
from slipstream_bench.recipes.files import read_recipe
from slipstream_bench.reports.listing import listing
from slipstream_bench.reports.tpu_tables import beside_published, tpu_entries, tpu_tables
from slipstream_bench.targets.mock_executor import limits_with
from slipstream_engine.contract import Row, Sampling, Span, Speculation, StepPlan
from slipstream_engine.planning.cost_model import DRAFT_MODEL
from slipstream_engine.planning.lengths import Lengths
from slipstream_engine.planning.steady_state import SteadyState
from tests.bench.projection.test_back_test import NO_HOST, planned
from tests.bench.support import call, workload

DRAFTED = {"model": "llama-3.2-1b", "num_speculative_tokens": 4}
RECIPE = """
model = "gemma-3-1b"
hardware = "v5e-1"
serve = { max_model_len = 512, max_num_batched_tokens = 32 }
workloads.one = { num_prompts = 2, max_concurrency = 1 }
published = { by = "Another", date = 2024-01-01, batch_size = 1, tokens_per_second = 100 }
servers.ngram = { serve.speculative_config.method = "ngram", acceptance = 0.9, plain = "plain" }
servers.plain = {}
"""


def run(acceptance, draft_step_cost, host=NO_HOST, **shape):
    """Drafts are so cheap that the scheduler takes every one that it is offered."""
    settings = Speculation(
        max_draft_tokens=3,
        prompt_lookup=(2, 4),
        doubling_tokens=10**6,
        draft_step_cost=draft_step_cost,
    )
    deployment = Deployment(
        replicas=1,
        limits=dataclasses.replace(limits_with(4), speculation=settings, max_step_rows=32),
        host=host,
        price=lambda plan: {"draft": 0.1} if plan.draft else {"model": 1.0},
        acceptance=acceptance,
    )
    load = workload(**{"num_prompts": 4, "max_concurrency": 1, "output_len": 401} | shape)
    return simulate(deployment, load, make_prompts(load, None).chats)


@pytest.mark.parametrize(("acceptance", "tokens_a_step"), [(0, 1), (0.5, 1.875), (1, 4)])
def test_a_draft_model_is_accepted_as_stated_and_its_steps_take_time(acceptance, tokens_a_step):
    found = run(acceptance, 1e-6)
    assert found.output_tokens / found.steps == pytest.approx(tokens_a_step, rel=0.04)
    assert found.output_tokens == 4 * 401 == found.steps + found.drafts.num_accepted_tokens
    assert found.duration == pytest.approx(found.steps + 0.1 * found.drafts.num_draft_tokens)


def test_the_host_is_waited_for_before_a_draft_and_before_its_verification():
    host = msgspec.structs.replace(NO_HOST, dispatch=0.5, draft_dispatch=0.02)
    found = run(1, 1e-6, host, num_prompts=1)
    # The later steps of a draft are dispatched while the first one runs.
    assert found.duration / found.steps == pytest.approx(0.02 + 3 * 0.1 + 0.5 + 1, rel=0.008)


def test_a_lookup_gains_as_much_as_the_answer_copies():
    shape = {"input_len": 200, "output_len": 200, "turns": 2}
    none, most, every = (run(x, None, **shape) for x in (0, 0.9, 1))
    assert none.steps >= 0.99 * none.output_tokens and "draft" not in every.seconds
    assert every.output_tokens / every.steps == pytest.approx(4, rel=0.1)
    # After each edit, two more tokens pass before the lookup has a match.
    assert 2 < most.output_tokens / most.steps < 1 + 0.9 + 0.9**2 + 0.9**3


@functools.cache
def llama(model, drafted=False):
    flags = {"quantization": "int8", "kv_cache_dtype": "int8", "max_num_batched_tokens": 64}
    return planned(model, "v5e-1", **flags | ({"speculative_config": DRAFTED} if drafted else {}))


def test_a_draft_step_costs_what_the_small_model_does_and_a_plain_step_no_more():
    both = llama("llama-3.1-8b", drafted=True).costs
    plan = StepPlan((Span(0, 1000, (1,), (0,)),), (Row(0, 0, 1000, Sampling()),))
    assert both.step(plan) == llama("llama-3.1-8b").costs.step(plan)
    alone = llama("llama-3.2-1b").costs
    for efficiency in (1, 0.5):
        found = both.at_efficiency(efficiency).step(plan._replace(draft=True))
        assert found == {DRAFT_MODEL: sum(alone.at_efficiency(efficiency).step(plan).values())}


def test_a_short_span_reads_its_keys_once_and_does_not_pay_for_the_tile():
    def seconds(drafted, tokens):
        return llama("llama-3.1-8b", drafted).costs.attention([(1900, tokens)], 64)["attention"]

    assert seconds(True, 1) == seconds(True, 4) < seconds(False, 4) / 2
    assert seconds(True, 9) == seconds(False, 9) == seconds(False, 4)


@pytest.mark.parametrize("clients", [1, 4])
def test_the_closed_form_agrees_with_the_scheduler(clients):
    layout, _, costs = llama("llama-3.1-8b", drafted=True)
    limits = layout.memory.limits
    load = workload(num_prompts=4 * clients, max_concurrency=clients, output_len=300)
    deployment = Deployment(
        replicas=1, limits=limits, host=NO_HOST, price=costs.step, acceptance=0.8
    )
    found = simulate(deployment, load, make_prompts(load, None).chats)
    each_token = found.duration * clients / found.output_tokens
    state = SteadyState(costs, limits, [Lengths(8, 300)] * 16, Sampling(), 0.8)
    assert state.at(clients).step_seconds == pytest.approx(each_token, rel=0.15)
    assert state.alone(Lengths(8, 300))[1] == pytest.approx(state.at(1).step_seconds, rel=0.05)
    assert SteadyState(costs, limits, [Lengths(8, 300)], Sampling()).at(1)[1] > 1.5 * each_token


def test_a_drafters_figure_states_its_acceptance_and_meets_no_published_row(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "host_costs", lambda *_: NO_HOST)
    (path := tmp_path / "drafts.toml").write_text(RECIPE)
    recipe = read_recipe(path)
    results = [msgspec.structs.replace(x, recipe=recipe.name) for x in projected(recipe)]
    assert "copy each token of its prompt with a chance of 0.9" in listing(results)
    entries = tpu_entries([recipe], {recipe.name: results})
    assert [ours.label for _, ours in beside_published(entries)] == ["plain"]
    published, _, ours = (table.rows for table in tpu_tables(entries))
    assert [row["Server"] for row in published] == ["Another, 2024-01-01", "plain"]
    cells = [(row["Drafter"], row["Assumed acceptance"]) for row in ours]
    assert cells == [("ngram", "0.9"), ("", "")] and ours[1]["Over plain decoding"] == ""
    drafted, plain = (x.projected.output_throughput for x in results)
    assert ours[0]["Over plain decoding"] == f"{drafted / plain:.2f}" and drafted > 1.5 * plain


@pytest.mark.parametrize("command", ["project", "size"])
def test_a_drafter_and_an_acceptance_need_each_other(command):
    words = [command, "gemma-2b", "--max-concurrency", 1]
    drafter = ["--speculative-config", '{"method": "ngram"}']
    assert "give --acceptance" in call(*words, *drafter, fails=True)
    assert "no use without --speculative-config" in call(*words, "--acceptance", 0.5, fails=True)
