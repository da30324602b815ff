"""/v1/embeddings on real engines, against sentence-transformers' vectors in float32."""

import contextlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime import programs
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.startup.load import load_executor
from tests.reference import EMBEDDINGS, TEXTS
from tests.support import live
from tests.support.embedders import POOLING, PROMPTED, VECTORS, embedder, modules
from tests.support.tiny_model import EOS

PATH = "/v1/embeddings"
# The longest text takes six steps, and shares them with the others.
SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16}
slow = pytest.mark.slow


@contextlib.contextmanager
def serving(folder, **options):
    options = EngineOptions(**SMALL | options)
    executor = load_executor(str(folder), options, select_programs=programs.smallest_and_largest)
    with live.in_thread(folder, executor) as server:
        yield server


@pytest.fixture(scope="module")
def model():
    with serving(EMBEDDINGS) as server:
        yield server


def embedded(server, texts, **keys):
    reply = server.openai.embeddings.create(model="org/tiny", input=texts, **keys)
    assert [x.index for x in reply.data] == list(range(len(reply.data)))
    return np.array([x.embedding for x in reply.data])


def assert_matches(server, name):
    """The second round finds whatever the prefix cache has kept."""
    batch = embedded(server, TEXTS[::-1] + TEXTS)
    alone = np.concatenate([embedded(server, text) for text in TEXTS])
    expected = VECTORS[name]
    error = np.abs(np.concatenate([batch, alone]) - (expected[::-1] + expected * 2)).max()
    assert error < 1e-4


@slow
def test_the_saved_model_alone_and_in_a_batch(model):
    assert_matches(model, "saved")
    assert model.metric("prefix_cache_hits_total") > 0
    assert {program.kind for program in model.executor.programs} == {"forward"}


@slow
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"])
def test_each_pooling_mode_without_normalizing(tmp_path, mode):
    files = {"modules.json": modules("Transformer", "Pooling"), POOLING: {"pooling_mode": mode}}
    with serving(embedder(tmp_path, files)) as server:
        assert_matches(server, mode)


@slow
@pytest.mark.parametrize("name", ["prompted", "chat", "prompted chat"])
def test_a_default_prompt_and_a_chat_template(tmp_path, name):
    files = (PROMPTED if "prompted" in name else {}) | (
        VECTORS["chat files"] if "chat" in name else {}
    )
    with serving(embedder(tmp_path, files)) as server:
        assert_matches(server, name)


@slow
def test_the_real_command_with_two_replicas():
    flags = ["--dtype", "float32", "--served-model-name", "org/tiny", "--data-parallel-size", 2]
    with live.as_process(EMBEDDINGS, *flags) as server:
        assert_matches(server, "saved")


@slow
def test_on_two_shards():
    with serving(EMBEDDINGS, tensor_parallel_size=2) as server:
        assert_matches(server, "saved")


@slow
def test_dimensions_floats_token_ids_and_usage(model):
    first = np.array(VECTORS["saved"])[:, :5]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    as_floats = embedded(model, TEXTS, dimensions=5, encoding_format="float")
    np.testing.assert_allclose(as_floats, expected, atol=1e-4)
    np.testing.assert_allclose(embedded(model, TEXTS, dimensions=5), as_floats, atol=1e-6)
    _, reply = model.post(PATH, input=[ord("a"), EOS], priority=1, user="u")
    np.testing.assert_allclose(reply["data"][0]["embedding"], VECTORS["saved"][0], atol=1e-4)
    assert reply["usage"] == {"prompt_tokens": 2, "total_tokens": 2}
    body = json.loads(model.fetch("/openapi.json")[1])["paths"][PATH]["post"]["requestBody"]
    (example,) = body["content"]["application/json"]["examples"].values()
    assert len(model.post(PATH, **example["value"])[1]["data"]) == 2


@slow
def test_bad_requests_are_named(model):
    for body, words in [
        ({"input": []}, "input 0: it is empty"),
        ({"input": ["a", "b" * 128]}, "input 1: the maximum context length is 128"),
        ({"input": [[1], [999]]}, "input 1: input: token id 999"),
        ({"input": [1.5]}, "input: must be a text"),
        ({"dimensions": 25}, "the model has 24"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"normalize": False}, "normalize is not supported"),
        ({"truncate_prompt_tokens": -1}, "truncate_prompt_tokens is not supported"),
    ]:
        status, reply = model.post(PATH, **{"input": "a"} | body)
        assert status == 400 and words in reply["error"]["message"], reply
    assert "use /v1/embeddings" in model.post("/v1/completions", prompt="a")[1]["error"]["message"]
    with pytest.raises(SetupError, match="draws no tokens"):
        ngram = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
        load_executor(str(EMBEDDINGS), EngineOptions(**SMALL, speculative_config=ngram))


@slow
def test_a_vector_that_is_not_finite_is_an_error(tmp_path):
    tensors = load_file(embedder(tmp_path) / "model.safetensors")
    tensors["norm.weight"][:] = 3e38
    save_file(tensors, tmp_path / "model.safetensors")
    with serving(tmp_path) as server:
        status, reply = server.post(PATH, input="a")
    assert status == 500 and "not finite" in reply["error"]["message"]


def test_a_language_model_says_why_it_has_none(server):
    status, reply = server.post(PATH, input="a")
    assert status == 404 and "modules.json" in reply["error"]["message"]
