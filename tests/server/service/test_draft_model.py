"""What start-up makes of --speculative-config."""

import json

import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.planning.layout import choose_layout
from slipstream_server.offline.arguments import check_options
from slipstream_server.service.draft_vocabulary import check_draft_model
from tests.support import tiny_model


def options(config, **others):
    return EngineOptions(**check_options({"speculative_config": config} | others))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("ngram", "give an object such as"),
        ({}, "needs a method or a model"),
        ({"method": "eagle"}, "'eagle'.* the methods are ngram and draft_model"),
        ({"method": "ngram", "num_tokens": 3}, "unknown field `num_tokens`"),
        ({"method": "ngram", "num_speculative_tokens": 0}, ">= 1.*num_speculative_tokens"),
        ({"method": "ngram", "model": "org/small"}, "ngram takes no model"),
        ({"method": "draft_model"}, "needs a model"),
        ({"model": "org/small", "prompt_lookup_max": 3}, "takes no prompt_lookup_max"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "5, above"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(config, cause):
    with pytest.raises(ValueError, match=cause):
        options(config)


def test_a_draft_model_needs_the_same_tokens_but_not_the_same_padding(tiny_folder, tmp_path):
    def check(folder):
        check_draft_model(find_model(str(tiny_folder)), options({"model": folder}))

    check(tiny_model.write(tmp_path / "padded", vocab_size=1024))
    path = tiny_model.write(tmp_path / "other") / "tokenizer.json"
    content = json.loads(path.read_text())
    ids = content["model"]["vocab"]
    ids["y"], ids["z"] = ids["z"], ids["y"]
    path.write_text(json.dumps(content))
    with pytest.raises(SetupError, match=r"another vocabulary .* token 121 is b'z', and not b'y'"):
        check(path.parent)
    with pytest.raises(SetupError, match="its vocab_size is 32000, and not 1001"):
        check("llama-2-7b")
    with pytest.raises(SetupError, match=r"^the draft model of --speculative-config: "):
        check(tmp_path / "missing")


def test_the_memory_plan_counts_the_draft_model_or_refuses_it(tiny_folder):
    def memory(config, hardware="v5e-4", **others):
        chosen = options(config, quantization="int8", **others)
        model = read_config(find_model("llama-2-7b").config)
        return choose_layout(model, chosen, find_hardware(hardware).machine).memory

    alone, both = (memory(x, tensor_parallel_size=4) for x in (None, {"model": "llama-2-7b"}))
    assert both.draft_bytes > both.weight_bytes + both.cache_bytes
    assert both.limits.page_count < alone.limits.page_count / 2
    assert 0.99 < both.total_bytes / alone.total_bytes < 1.01
    with pytest.raises(SetupError, match=r"the draft model \(.*\) and the programs .* no room"):
        memory({"model": "llama-2-13b"}, "v5e-1")
    # The draft model's cache comes on top of a size that is given, so it is not to blame.
    small = {"kv_cache_memory_bytes": "512M", "max_model_len": 4096, "tensor_parallel_size": 1}
    with pytest.raises(SetupError, match=r"there is room for [\d.]+ MiB; it would fit"):
        memory({"model": "llama-2-7b"}, **small)
    with pytest.raises(SetupError, match=r"^the draft model .*size 8 does not divide"):
        memory({"model": tiny_folder}, "v5e-8", tensor_parallel_size=8)
