"""LoRA adapters on the real engine and orchestrator, against PEFT and against merged weights."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.peft import find_adapter, read_adapter
from slipstream_engine.options import EngineOptions
from slipstream_engine.speculative_config import parse_speculative_config
from slipstream_engine.startup.load import load_executor
from slipstream_server.orchestrator.messages import Adapter
from tests.engine.runtime.test_executor import compiles
from tests.reference import ADAPTERS, FAMILIES, IDS
from tests.support import tiny_model
from tests.support.adapters import write_adapter
from tests.support.driver import request, run

pytestmark = pytest.mark.slow

PEFT = json.loads((ADAPTERS / "scores.json").read_text())
XLA = {"cpu_kernels": "reference"}
TWO = {"tensor_parallel_size": 2}


class Engine:
    def __init__(self, model, kinds=("forward", "sample"), **changes):
        def few_programs(every):
            largest = {program.kind: program for program in every}
            return [*map(largest.get, kinds), *(x for x in every if x.kind == "load_adapter")]

        small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_model_len": 128}
        lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
        self.options = EngineOptions(max_num_batched_tokens=48, **small | lora | changes)
        self.base = find_model(str(model))
        self.executor = load_executor(self.base, self.options, select_programs=few_programs)

    def adapter(self, folder):
        found = find_adapter(str(folder), self.base, self.options.max_lora_rank)
        return Adapter(folder.name, found.location, found.digest)

    def run(self, *waves, **settings):
        config, dtype = self.base.model_config(), self.options.dtype
        return run(
            self.executor,
            *waves,
            read_adapter=lambda x: read_adapter(x.location, x.digest, config, dtype),
            **settings,
        )


def scoring(adapter):
    return request(IDS, 1, score_prompt=True, logprobs=0, adapter=adapter)


def scores(answer):
    return [each.chosen for each in (*answer.prompt.logprobs, *answer.logprobs)]


def outputs(answers):
    return [(answer.tokens, answer.logprobs) for answer in answers]


def stored_adapters(engine, family):
    """By the key of their scores, with the base."""
    folders = sorted((ADAPTERS / family).iterdir())
    return {family: None} | {f"{family}/{x.name}": engine.adapter(x) for x in folders}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", XLA),
        ("llama3", TWO),
        ("phi3", {}),
        ("phi3-partial", TWO),
        ("granite", {}),
        ("gemma3-vision", {}),
        ("gemma4", {}),
        ("gemma4-moe", TWO),
        ("qwen3.5", TWO),
        ("qwen3.5-moe", {}),
        ("gpt-oss", {}),
        ("mixtral", XLA | TWO),
    ],
    ids=str,
)
def test_adapters_score_as_in_peft_beside_the_base_and_after_prefix_hits(family, options):
    engine = Engine(FAMILIES / family, **options)
    adapters = stored_adapters(engine, family)
    # One at a time, so that each could take the pages of those before it.
    first, again = (
        [[request(IDS, 1, logprobs=0, adapter=x)] for x in adapters.values()] for _ in range(2)
    )
    with compiles() as events:
        mixed, _ = engine.run([scoring(adapter) for adapter in adapters.values()])
        in_turn, _ = engine.run(*first, *again)
    assert not events
    for at, (key, adapter) in enumerate(adapters.items()):
        np.testing.assert_allclose(scores(mixed[at]), PEFT[key], atol=2e-4)
        assert not adapter or np.abs(np.subtract(PEFT[key], PEFT[family])).max() > 0.2
        cold, warm = in_turn[at :: len(adapters)]
        assert cold.prompt.cached_tokens == 0 and warm.prompt.cached_tokens >= 48
        np.testing.assert_allclose(scores(cold) + scores(warm), PEFT[key][-1], atol=2e-4)


def test_in_int8_an_answer_does_not_depend_on_the_adapters_beside_it(tiny_folder, tmp_path):
    engine = Engine(tiny_folder, quantization="int8", max_loras=3)
    folders = [write_adapter(tmp_path / str(x), tiny_folder, x, rank=x) for x in (1, 3, 8, 6)]
    adapters = [None, *map(engine.adapter, folders)]

    def asked(order):
        return [request(IDS[: 9 + 7 * x], 12, logprobs=3, adapter=adapters[x]) for x in order]

    alone, _ = engine.run(*([each] for each in asked(range(5))), prefix_caching=False)
    for order in ([0, 1, 2, 3, 4], [4, 2, 0, 2, 1, 3], [3, 3, 3, 1]):
        together, _ = engine.run(asked(order), prefix_caching=False)
        assert outputs(together) == outputs(alone[x] for x in order)


def merged_weights(adapter):
    weights, factors = tiny_model.tensors(), load_file(adapter / "adapter_model.safetensors")
    for name, a in factors.items():
        if ".lora_A" in name:
            matrix = name.removeprefix("base_model.model.").replace(".lora_A", "")
            added = 2 * factors[name.replace("lora_A", "lora_B")] @ a
            weights[matrix] = weights[matrix].astype(np.float32) + added
    return weights


@pytest.fixture(scope="module")
def floats(tiny_folder, tmp_path_factory):
    """An adapter, and the scores of a model that has it in its weights and of the base."""
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_folder, strength=0.5)
    merged = tiny_model.write(tmp_path_factory.mktemp("merged"), merged_weights(adapter))
    engines = (Engine(model, enable_lora=False) for model in (merged, tiny_folder))
    return adapter, np.array([scores(x.run([scoring(None)])[0][0]) for x in engines])


@pytest.mark.parametrize(
    ("quantization", "dtype"), [("int8", "float32"), ("w8a8", "bfloat16"), ("int4", "float32")]
)
def test_on_two_devices_quantizing_costs_an_adapter_what_it_costs_the_base(
    tiny_folder, floats, quantization, dtype
):
    engine = Engine(tiny_folder, quantization=quantization, dtype=dtype, **TWO)
    folder, exact = floats
    answers, _ = engine.run([scoring(engine.adapter(folder)), scoring(None)])
    adapted, base = np.abs(list(map(scores, answers)) - exact).mean(axis=1)
    assert adapted < 1.5 * base < np.abs(exact[0] - exact[1]).mean() / 2


def test_speculation_gives_the_plain_answer(tiny_folder, tmp_path):
    draft = tiny_model.write_first_layer(tmp_path / "draft", tiny_folder)
    speculation = parse_speculative_config(json.dumps({"model": str(draft)}))
    kinds = ("forward", "sample", "steer", "recount")
    engine = Engine(tiny_folder, kinds, quantization="int8", speculative_config=speculation)
    folders = [write_adapter(tmp_path / str(x), tiny_folder, x, strength=0.1) for x in range(3)]
    asked = [  # The penalty makes an answer repeat itself, so that n-grams match.
        request([9, 8, 7, 6] * 5, 40, logprobs=1, frequency_penalty=-0.7, adapter=adapter)
        for adapter in (None, *map(engine.adapter, folders))
    ]
    plain, _ = engine.run(asked, speculation=None)
    assert len({tuple(answer.tokens) for answer in plain}) == len(asked)
    # Half of a model costs too much to be chosen as a drafter. Without a cost, n-grams draft.
    limits = engine.executor.limits.speculation
    for cost in (0.01, None):
        found, stats = engine.run(
            asked, speculation=dataclasses.replace(limits, draft_step_cost=cost)
        )
        assert outputs(found) == outputs(plain)
        assert 5 < sum(stats.speculation.accepted_by_position) < stats.speculation.draft_tokens
