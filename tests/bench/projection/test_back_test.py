"""The cost model against what others have timed or estimated on v5e, and against arithmetic."""

import msgspec
import pytest

from slipstream_bench.commands.reproduce import projected
from slipstream_bench.projection import project
from slipstream_bench.projection.dispatch import CallShape, dispatch_seconds
from slipstream_bench.projection.simulation import Deployment, simulate
from slipstream_bench.recipes.files import all_recipes, find_recipe
from slipstream_bench.reports.back_test import back_test_rows
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import HostCosts
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.contract import Row, Sampling, Span, StepPlan
from slipstream_engine.planning import cost_model
from slipstream_engine.planning.hardware import CHIPS, find_hardware
from slipstream_engine.planning.lengths import Lengths
from slipstream_engine.planning.prices import Prices
from slipstream_engine.planning.records import Matmul
from slipstream_engine.planning.steady_state import SteadyState
from tests.bench.support import ROOT, call, workload

V5E = Prices(CHIPS["v5e"])
NO_HOST = HostCosts(step=0, step_per_sequence=0, front_end_per_token=0)


def ratios(recipe):
    return [x.ratio for x in back_test_rows(recipe, recipe.back_test, list(projected(recipe)))]


def planned(model, hardware, **flags):
    return EngineSpec("", model, {"max_model_len": 2048} | flags).planned_on(
        find_hardware(hardware)
    )


@pytest.mark.parametrize("chips", [8, 16])
def test_decodes_are_priced_above_their_measured_time(chips):
    found = ratios(find_recipe(f"v5e-back-test-decode-x{chips}"))
    assert len(found) == 5 and all(1 <= ratio <= 1.7 for ratio in found)


def test_long_prefills_are_priced_near_their_measured_time():
    *_, a, b, c = ratios(find_recipe("v5e-back-test-prefill"))
    assert all(0.9 <= ratio <= 1.3 for ratio in (a, b, c))


@pytest.mark.slow
def test_a_whole_run_is_not_projected_much_faster_than_it_was_measured(monkeypatch):
    monkeypatch.setattr(project, "host_costs", lambda *_: NO_HOST)
    recipe = find_recipe("v5e-back-test-whole-run")
    shorter = {"greedy": msgspec.structs.replace(recipe.workloads["greedy"], num_prompts=3000)}
    (ratio,) = ratios(msgspec.structs.replace(recipe, workloads=shorter))
    assert 1 / 1.15 <= ratio <= 1.2


def test_single_operations_are_priced_above_their_measured_time():
    for size, seconds in ((4096, 827e-6 - 110e-6), (8192, 6047e-6 - 110e-6)):
        assert 1 <= V5E.matmul(Matmul(size, size, 2 * size**2, "none"), size) / seconds <= 1.35
    assert 1 <= V5E.all_reduce(34_000_000, 4) / 2 / 680e-6 <= 1.1  # An all-gather is half of one.


@pytest.mark.parametrize(
    ("quantization", "tokens", "ms"),
    [("none", 16, 6.35), ("int8", 16, 3.94), ("none", 512, 15.1), ("int8", 512, 13.3)],
)
def test_steps_are_priced_near_the_compilers_estimates(quantization, tokens, ms):
    costs = planned("gemma-2b", "v5e-1", quantization=quantization).costs
    seconds = costs.forward(tokens)[cost_model.MATMULS]
    seconds += sum(costs.sample(Sampling(), 16).values())
    assert 0.9 <= 1000 * seconds / ms <= 1.15


def test_each_kind_of_row_adds_its_sampling():
    costs = planned("gemma-2b", "v5e-1").costs
    top_k, top_p = Sampling(temperature=1, top_k=20), Sampling(temperature=1, top_p=0.9)

    def seconds(*kinds):
        rows = tuple(Row(0, 0, 0, kind) for kind in kinds * (64 // len(kinds)))
        return costs.step(StepPlan((Span(0, 0, (1,), (0,)),), rows))[cost_model.SAMPLING]

    each = [seconds(Sampling(), kind) for kind in (top_k, top_p)]
    assert seconds(Sampling()) < min(each) and max(each) < seconds(top_k, top_p) < sum(each)


def test_w8a8_does_not_undercut_the_compilers_estimate():
    def mlp(recipe):
        shapes = ((2 * 16384, 2048), (2048, 16384))
        matmuls = [Matmul(*shape, shape[0] * shape[1], recipe) for shape in shapes]
        return sum(V5E.matmul(x, 512) + V5E.beside_matmul(x, 512) for x in matmuls)

    assert mlp("int8") >= 559e-6 and mlp("w8a8") / mlp("int8") >= 609 / 559


@pytest.mark.parametrize(
    ("flags", "doubt"),
    [
        ("--quantization int8", None),
        ("--quantization int4", "int4's price"),
        ("--quantization w8a8", "w8a8's price"),
        ("--dtype float32", "float32's price"),
        ("--hardware v6e-1", "v6e's efficiencies"),
    ],
)
def test_a_price_without_evidence_says_so(flags, doubt):
    shown = call("step", "gemma-2b", "--hardware", "v5e-1", *flags.split())
    assert "projected" in shown and "measured" not in shown
    assert f"| {doubt} |" in shown if doubt else "Doubts" not in shown


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("gemma-2b", {}, marks=pytest.mark.slow),  # Its slots are the limit,
        ("llama-2-7b", {"quantization": "int8"}),  # and here the cache is.
    ],
)
def test_the_closed_form_agrees_with_the_scheduler(model, flags):
    layout, _, costs = planned(model, "v5e-1", **flags)
    limits = layout.memory.limits
    load = workload(num_prompts=12 * min(256, limits.page_count // 3), lengths="lognormal")
    load = msgspec.structs.replace(load, input_len=121, output_len=100)
    chats = project.prompts_in_ids(load, limits.vocab_size, limits.max_model_len).chats
    deployment = Deployment(replicas=1, limits=limits, host=NO_HOST, price=costs.step)
    ends = [timing.e2el for timing in simulate(deployment, load, chats).timings]
    first, last = len(ends) // 4, 3 * len(ends) // 4  # It is steady between these.
    lengths = [Lengths(len(x.turns[0].content), x.turns[0].output_len) for x in chats]
    closed = SteadyState(costs, limits, lengths, Sampling()).fastest().requests_per_second
    assert closed == pytest.approx((last - first) / (ends[last] - ends[first]), rel=0.15)


# Matmuls at the bfloat16 peak and reads of the cache, with nothing else, in tokens/s for each chip.
BOUNDS = {
    "gemma-2b": (23_000, 25_300),
    "gemma-7b": (3_375, 4_625),
    "llama-2-7b": (3_125, 4_875),
    "llama-2-13b": (1_875, 2_875),
    "llama-3-8b": (6_125, 7_250),
}


def test_the_stored_rows_are_below_their_bounds_and_the_readme_repeats_them():
    recipes = [recipe for recipe in all_recipes() if recipe.published]
    readme = (ROOT / "README.md").read_text()
    assert len(recipes) == 13
    for recipe in recipes:
        result = read_results(ROOT / f"benchmarks/results/{recipe.name}.projected.json")[0]
        ours, theirs = result.projected.output_throughput, recipe.published.tokens_per_second
        assert ours / result.chips < BOUNDS[recipe.model]["quantization" in recipe.serve]
        row = f"{theirs / result.chips:,.0f} | *{ours / result.chips:,.0f}* | *{ours / theirs:.2f}*"
        assert row in readme


@pytest.mark.slow
def test_dispatch_costs_more_with_more_arrays():
    few, many = (dispatch_seconds(CallShape(2, count, count, 4096)) for count in (1, 300))
    assert 0 < few < many
