"""generation_config.json, as the executor sees it behind real sockets."""

import contextlib
import json
import logging

import pytest

from slipstream_engine.contract import Sampling
from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.service.generation_defaults import (
    GenerationDefaults,
    read_generation_defaults,
)
from tests.support import live, tiny_model
from tests.support.fake_executor import FakeExecutor, limits

ROUTES = {
    "/v1/completions": {"prompt": [1, 2, 3, 4]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "four"}]},
}
LONG = {"role": "user", "content": "more than ten tokens"}
QWEN = {
    "do_sample": True,
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "repetition_penalty": 1.05,
}


def write(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@contextlib.contextmanager
def serving(folder, **settings):
    tiny_model.tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with live.in_thread(write(folder, **settings), FakeExecutor(limits())) as server:
        yield server


def last_sampling(server):
    sampling = server.executor.plans[-1].rows[0].sampling
    return sampling.temperature, sampling.top_p, sampling.top_k


def ask(server, route, **body):
    """Temperature, top_p, top_k and the answer's length."""
    status, reply = server.post(route, **ROUTES[route] | body)
    assert status == 200, reply
    return *last_sampling(server), reply["usage"]["completion_tokens"]


def test_defaults_fill_what_an_http_request_leaves_out(tmp_path):
    nulls = dict.fromkeys(["temperature", "top_p", "top_k", "max_tokens"])
    with serving(tmp_path, **QWEN, max_new_tokens=20) as server:
        for route in ROUTES:
            assert ask(server, route) == ask(server, route, **nulls) == (0.7, 0.8, 20, 20)
            assert ask(server, route, temperature=0, max_tokens=30) == (0, 0.8, 20, 30)
            assert ask(server, route, top_p=1, top_k=0) == (0.7, 1, 0, 20)
            assert ask(server, route, top_k=-1, max_completion_tokens=1) == (0.7, 0.8, 0, 1)
            assert server.executor.plans[-1].rows[0].sampling.repetition_penalty == 1.05
        replies = server.stub.Decode(pb.DecodeRequest(text_content={"text": "four"}))
        count = sum(len(reply.stream_content.samples[0].token_ids) for reply in replies)
        assert (*last_sampling(server), count) == (0, 1, 0, 60)


def test_no_sampling_means_greedy_and_a_long_default_takes_the_room_left(tmp_path):
    with serving(tmp_path, **QWEN | {"do_sample": False}, max_new_tokens=2048) as server:
        for route in ROUTES:
            assert ask(server, route) == (0, 1, 0, 60)
            assert ask(server, route, temperature=0.5) == (0.5, 1, 0, 60)


def test_without_settings_the_defaults_are_those_of_openai(tmp_path):
    with serving(tmp_path, temperature=None) as server:
        assert [ask(server, route) for route in ROUTES] == [(1, 1, 0, 16), (1, 1, 0, 60)]
    (tmp_path / "preset.json").write_text("{}")
    assert read_generation_defaults(tmp_path / "preset.json") == GenerationDefaults()


def test_what_cannot_be_applied_is_refused_by_name(tmp_path, caplog):
    caplog.set_level(logging.INFO, "slipstream_server")
    neutral = {"num_beams": 1, "min_p": None, "typical_p": 1.0, "pad_token_id": 0, "max_length": 20}
    read_generation_defaults(write(tmp_path, **QWEN, **neutral))
    assert caplog.messages[-1].endswith("=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05")
    read_generation_defaults(write(tmp_path, do_sample=False, typical_p=0.5))
    with pytest.raises(
        SetupError, match=r": begin_suppress_tokens=\[5\]\. .*--generation-config none"
    ):
        read_generation_defaults(write(tmp_path, **QWEN, **neutral, begin_suppress_tokens=[5]))


def test_suppressed_tokens_get_the_lowest_bias_beside_the_requests_own(tmp_path):
    with serving(tmp_path, suppress_tokens=[5, 6, 5000]) as server:
        for route in ROUTES:
            ask(server, route, max_tokens=1, logit_bias={"6": 1, "7": 2})
            biases = server.executor.plans[-1].rows[0].sampling.logit_bias
            assert dict(biases) == {5: -100, 6: 1, 7: 2}
        full = dict.fromkeys(range(7, 307), 1)
        status, reply = server.post("/v1/completions", prompt=[1], logit_bias=full)
        assert status == 400 and "suppress_tokens have 302" in reply["error"]["message"]


def test_without_that_file_the_settings_in_the_config_count(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return read_generation_defaults(tmp_path)

    old_defaults = {"do_sample": False, "top_k": 50, "max_length": 20, "num_beams": 1}
    assert read(**old_defaults, repetition_penalty=1.5) == GenerationDefaults(
        sampling=Sampling(temperature=1.0, repetition_penalty=1.5)
    )
    with pytest.raises(SetupError, match=r"/config.json has .* begin_suppress_tokens"):
        read(begin_suppress_tokens=[5])


def test_the_models_stop_strings_end_an_answer_on_every_protocol(tmp_path):
    with serving(tmp_path, stop_strings=["cd", "<eot>"], eos_token_id=tiny_model.EOS) as server:
        server.executor.next_token = lambda context: b"abcdef"[(len(context) - 4) % 6]

        def text(**body):
            reply = server.post("/v1/completions", prompt=[1, 2, 3, 4], max_tokens=6, **body)[1]
            return reply["choices"][0]["text"]

        assert [text(), text(stop="f"), text(ignore_eos=True)] == ["ab", "ab", "abcdef"]
        assert text(guided_regex="abcdef") == "abcdef"
        replies = server.stub.Decode(pb.DecodeRequest(text_content={"text": "four"}))
        assert "".join(reply.stream_content.samples[0].text for reply in replies) == "ab"
        server.executor.next_token = lambda _: tiny_model.END_OF_TURN
        assert ask(server, "/v1/chat/completions")[-1] == 1


def test_the_models_limits_on_the_length_hold_where_a_request_has_none(tmp_path):
    with serving(tmp_path, max_length=10, min_new_tokens=3, eos_token_id=tiny_model.EOS) as server:
        for route in ROUTES:
            assert [ask(server, route)[-1], ask(server, route, max_tokens=30)[-1]] == [6, 30]
        assert ask(server, "/v1/chat/completions", messages=[LONG])[-1] == 5

        server.executor.next_token = lambda _: tiny_model.EOS
        for body, length in (({}, 4), ({"min_tokens": 0}, 1), ({"max_tokens": 2}, 2)):
            assert ask(server, "/v1/chat/completions", **body)[-1] == length


def test_each_prompt_of_a_request_gets_the_models_min_new_tokens(tmp_path):
    with serving(tmp_path, min_new_tokens=5, eos_token_id=tiny_model.EOS) as server:
        server.executor.next_token = lambda _: tiny_model.EOS
        # The context has room for 2 tokens after the first prompt.
        reply = server.post("/v1/completions", prompt=[[1] * 62, [2] * 4])[1]
        assert reply["usage"]["completion_tokens"] == 2 + 6


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("temperature", [-1, "0.7", True, float("nan"), float("inf"), 10**400]),
        ("top_p", [1.5, [0.9]]),
        ("top_k", [-2, 1.5]),
        ("min_p", [2]),
        ("repetition_penalty", [0]),
        ("max_new_tokens", [0]),
        ("do_sample", ["false", 0]),
        ("stop_strings", [[""], [1], {}]),
    ],
)
def test_an_invalid_value_is_refused_with_its_file_and_key(tmp_path, key, values):
    for value in values:
        with pytest.raises(SetupError, match=rf"generation_config\.json: {key} must be"):
            read_generation_defaults(write(tmp_path, **{key: value}))
