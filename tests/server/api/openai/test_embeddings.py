"""/v1/embeddings on real engines, against sentence-transformers' vectors in float32."""

import contextlib
import json

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.contract import Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime import programs
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.startup.load import load_executor
from slipstream_protos.jetstream_pb2 import DecodeRequest
from slipstream_server.config.lora_flags import LoraModule
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.messages import Request
from tests.reference import EMBEDDINGS, TEXTS
from tests.server.multihost.test_hosts import host
from tests.support import live
from tests.support.adapters import write_adapter
from tests.support.embedders import POOLING, PROMPTED, VECTORS, embedder, modules
from tests.support.tiny_model import EOS

PATH = "/v1/embeddings"
# The longest text takes six steps, and shares them with the others.
SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16}
slow = pytest.mark.slow


@contextlib.contextmanager
def serving(folder, server_options=(), **options):
    options = EngineOptions(**SMALL | options)
    executor = load_executor(str(folder), options, select_programs=programs.smallest_and_largest)
    with live.in_thread(folder, executor, **dict(server_options)) as server:
        yield server


@pytest.fixture(scope="module")
def model():
    with serving(EMBEDDINGS) as server:
        yield server


def embedded(server, texts, model="org/tiny", **keys):
    reply = server.openai.embeddings.create(model=model, input=texts, **keys)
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
def test_on_two_hosts():
    port = live.free_port_pair()
    with (
        live.running(host(EMBEDDINGS, port, 1, "--served-model-name", "org/tiny")),
        live.started(host(EMBEDDINGS, port, 0, "--served-model-name", "org/tiny")) as server,
    ):
        assert_matches(server, "saved")


@slow
def test_adapters_in_either_spelling_give_the_vectors_of_merged_weights(tmp_path):
    def of_the_bare_decoder(tensors):
        for name in list(tensors):
            tensors[name.replace("model.model.", "model.")] = tensors.pop(name)

    full = write_adapter(tmp_path / "full", EMBEDDINGS)
    bare = write_adapter(
        tmp_path / "bare", EMBEDDINGS, edit=of_the_bare_decoder, task_type="FEATURE_EXTRACTION"
    )
    factors, merged = load_file(bare / "adapter_model.safetensors"), embedder(tmp_path / "merged")
    weights = load_file(merged / "model.safetensors")
    for name in weights:
        stem = f"base_model.model.{name.removesuffix('weight')}lora_"
        if f"{stem}A.weight" in factors:
            weights[name] += 2 * factors[f"{stem}B.weight"] @ factors[f"{stem}A.weight"]
    save_file(weights, merged / "model.safetensors")
    with serving(merged) as server:
        expected = embedded(server, TEXTS)
    assert np.abs(expected - VECTORS["saved"]).max() > 0.01
    adapters = {"lora_modules": (LoraModule("full", str(full)), LoraModule("bare", str(bare)))}
    with serving(EMBEDDINGS, adapters, enable_lora=True, max_loras=1) as server:
        for name in ("full", "bare"):  # No prefix of one model may serve another.
            assert_matches(server, "saved")
            np.testing.assert_allclose(embedded(server, TEXTS, model=name), expected, atol=1e-4)


@slow
@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_quantized_vectors_point_the_same_way(options):
    with serving(EMBEDDINGS, **options) as server:
        found = embedded(server, TEXTS)
    assert np.abs(found - VECTORS["saved"]).max() > 1e-4
    assert (found * VECTORS["saved"]).sum(1).min() > 0.995


@slow
@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_an_input_that_is_preempted_halfway_keeps_its_vector(tmp_path, mode):
    files = {"modules.json": modules("Transformer", "Pooling"), POOLING: {"pooling_mode": mode}}
    options = EngineOptions(**SMALL | {"max_num_seqs": 1})
    executor = load_executor(str(embedder(tmp_path, files)), options)
    core, found = EngineCore(executor, by_priority=True), {}
    order = sorted(range(len(TEXTS)), key=lambda at: -len(TEXTS[at]))
    for urgency, at in enumerate(order):  # Each is more urgent than the one that is running.
        prompt = (*TEXTS[at].encode(), EOS)
        core.add(
            Request(id=at, prompt=prompt, max_tokens=0, sampling=Sampling(), priority=-urgency)
        )
        found |= {x.request_id: x.prompt for _ in range(2) for x in core.turn()}
    while not core.is_idle:
        found |= {x.request_id: x.prompt for x in core.turn()}
    assert core.stats().preemptions > 0
    vectors = [np.frombuffer(found[at].embedding, np.float32) for at in range(len(TEXTS))]
    np.testing.assert_allclose(vectors, VECTORS[mode], atol=1e-4)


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
    listed = json.loads(model.fetch("/openapi.json")[1])["paths"]
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        assert "use /v1/embeddings" in model.post(path)[1]["error"]["message"]
        assert path not in listed
    with pytest.raises(grpc.RpcError, match="use /v1/embeddings"):
        list(model.stub.Decode(DecodeRequest(text_content={"text": "a"}, max_tokens=1)))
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
