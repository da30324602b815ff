"""LoRA adapters in the load generator, the recipes and the projector."""

from collections import Counter

import pytest

from slipstream_bench.load.generator import Target
from slipstream_bench.load.prompts import make_prompts
from slipstream_bench.measures.load import measure
from slipstream_bench.projection.adapters import fetch_for
from slipstream_bench.projection.simulation import Deployment, simulate
from slipstream_bench.recipes.files import read_recipe
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import HostCosts
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.cost_model import ADAPTER_LOADS, ADAPTERS
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.planning.prices import ADAPTER_LOAD_RATE
from tests.bench.support import at_once, bench, call, jetstream, mock, workload

RECIPE = """
title = "Adapters"
model = "{model}"
serve = {{ max_model_len = 64, max_num_seqs = 2, max_num_batched_tokens = 8, enable_lora = {on} }}
servers.mixed.random_adapters = 5
workloads.few = {{ num_prompts = 12, max_concurrency = 2, input_len = 6, output_len = 3 }}
"""


def test_adapters_are_drawn_evenly_from_the_shape_seed_and_change_no_other_draw():
    shape = {"num_prompts": 900, "lengths": "uniform", "request_rate": 5}
    plain = make_prompts(workload(**shape), None).chats
    first, again, other = (
        make_prompts(workload(**shape | seeds, lora_modules=("a", "b", "c")), None).chats
        for seeds in ({}, {"seed": 1}, {"shape_seed": 1})
    )
    assert [chat._replace(adapter=None) for chat in first] == plain
    names = [[chat.adapter for chat in chats] for chats in (first, again, other)]
    assert names[0] == names[1] != names[2]
    assert all(250 < names[0].count(name) < 350 for name in "abc")


def test_each_chat_keeps_its_adapter_as_its_model(tmp_path):
    asked = Counter()

    def answer(body):
        asked[body["model"]] += body["max_tokens"] == 9
        return at_once(body)

    with mock(answer) as url:
        load = ("--num-prompts", 12, "--turns", 5, "--output-len", 9, "--out", tmp_path / "a.json")
        shown = call("run", "--lora-modules", "a", "b", "--base-url", url, *load)

    assert asked.keys() == {"a", "b"} and asked.total() == 60 and asked["a"] % 5 == 0
    assert "2 adapters" in shown
    assert read_results(tmp_path / "a.json")[0].workload.lora_modules == ("a", "b")


def test_an_adapter_that_the_server_lacks_is_reported_before_the_run():
    async def answer(body):
        if body["model"] == "b":
            yield {"error": {"message": "there is no model b"}}
        async for event in at_once(body):
            yield event

    with mock(answer) as url, pytest.raises(SetupError, match=r"trial.*no model b"):
        measure(Target(url=url), workload(lora_modules=("a", "b")))


def test_over_grpc_the_adapter_is_jetstreams_field():
    seen = []
    with jetstream(on_request=seen.append) as url:
        measure(Target(url=url), workload(num_prompts=20, output_len=9, lora_modules=("a", "b")))
    assert {x.lora_adapter_id for x in seen if x.max_tokens == 9} == {"a", "b"}


def test_random_adapters_need_lora(tmp_path):
    (path := tmp_path / "a.toml").write_text(RECIPE.format(model="m", on="false"))
    with pytest.raises(SetupError, match=r"line 5: .*needs `enable_lora`"):
        read_recipe(path)


@pytest.mark.slow
def test_a_recipe_serves_its_random_adapters_and_leaves_no_files(
    tiny_folder, tmp_path, monkeypatch
):
    (tmp_path / "a.toml").write_text(RECIPE.format(model=tiny_folder, on="true"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    bench("reproduce", tmp_path / "a.toml", "--root", tmp_path)
    (result,) = read_results(tmp_path / "a.result.json")
    assert (result.completed, result.failed, result.server["random_adapters"]) == (12, 0, 5)
    assert not list(tmp_path.glob("slipstream-adapters-*"))


def planned(**flags):
    engine = EngineSpec("ours", "llama-3.1-8b", {"quantization": "int8"} | flags)
    layout, _, costs = engine.planned_on(find_hardware("v5e-1"))
    return layout.memory, costs


def projected(memory, costs, names):
    load = workload(num_prompts=6, max_concurrency=1, output_len=2, lora_modules=tuple(names))
    deployment = Deployment(
        replicas=1,
        limits=memory.limits,
        host=HostCosts(step=0, step_per_sequence=0, front_end_per_token=0),
        price=costs.step,
        fetch_adapter=fetch_for(load, costs),
    )
    chats = make_prompts(load, None).chats
    chats = [x._replace(adapter=name) for x, name in zip(chats, names, strict=True)]
    return simulate(deployment, load, chats)


@pytest.mark.slow
def test_a_projection_pays_for_each_load_and_for_reading_the_factors():
    memory, costs = planned(enable_lora=True, max_loras=2)
    # PEFT counts 41,943,040 parameters in such an adapter.
    assert memory.adapter_bytes == pytest.approx(2 * (size := 2 * 41_943_040), rel=1e-4)
    for names, loads in (("ababab", 2), ("abcabc", 6)):
        found = projected(memory, costs, names)
        assert found.output_tokens == 12
        assert found.seconds[ADAPTER_LOADS] == pytest.approx(loads * size / ADAPTER_LOAD_RATE, 1e-3)
        assert found.seconds[ADAPTERS] / found.steps > 2 * size / 819e9  # A v5e's bandwidth.

    with pytest.raises(SetupError, match="needs --enable-lora"):
        projected(*planned(), "aaaaaa")
