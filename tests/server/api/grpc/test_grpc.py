import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from slipstream_engine.contract import Sampling
from slipstream_protos import jetstream_pb2 as pb
from tests.support.fake_executor import hashed_logprob
from tests.support.tiny_model import BOS, EOS

A = {"text_content": {"text": "a"}}
STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


def merged(server, **fields):
    """The messages of a call for one sample, as one sample. Only its text is not joined."""
    whole = pb.DecodeResponse.StreamContent.Sample()
    for reply in server.stub.Decode(pb.DecodeRequest(**fields)):
        whole.MergeFrom(*reply.stream_content.samples)
    return whole


def last_sampling(server):
    return server.executor.plans[-1].rows[-1].sampling


def decode(server, **fields):
    """Each sample's joined text and ids."""
    messages = [
        reply.stream_content.samples for reply in server.stub.Decode(pb.DecodeRequest(**fields))
    ]
    return [
        (
            "".join(part.text for part in parts),
            [token for part in parts for token in part.token_ids],
        )
        for parts in zip(*messages, strict=True)
    ]


def test_the_bytes_on_the_wire_are_jetstreams(server):
    """Written out from its field numbers, so that our own .proto is not the judge."""
    server.script(ord("k"))
    old_fields = b"\x0a\x01s\x18\x01"  # 1 and 3, now reserved.
    metadata = b"\x3a\x05\x0d\x00\x00\x80\x3f"
    call = server.channel.unary_stream("/jetstream_proto.Orchestrator/Decode")
    text = old_fields + b"\x20\x01" + b"\x2a\x04\x0a\x02hi" + metadata + b"\x40\x01\x4a\x00"
    # Ours come last in their messages, as fields 102 and 100, which its clients skip.
    length, usage = b"\xb0\x06\x02", b"\xa2\x06\x04\x08%c\x18\x01"
    assert list(call(text)) == [b"\x1a\x0b\x0a\x09\x0a\x01k\x12\x01k" + length + usage % 3]
    ids_with_bos = b"\x20\x01" + b"\x32\x04\x0a\x02\x05\x06" + b"\x50\x01"
    assert list(call(ids_with_bos)) == [b"\x1a\x08\x0a\x06\x12\x01k" + length + usage % 2]
    assert server.prompts == [[BOS, *b"hi"], [5, 6]]
    assert (
        server.channel.unary_unary("/jetstream_proto.Orchestrator/HealthCheck")(b"") == b"\x08\x01"
    )


def test_text_gets_text_and_ids_and_the_stop_token_has_no_text(server):
    ids = [*"né".encode(), EOS]
    server.script(*ids)
    assert decode(server, text_content={"text": "a"}) == [("né", ids)]
    assert decode(server, token_content={"token_ids": [5]}, num_samples=2) == [("", ids)] * 2
    decode(server, text_content={"text": "<s>b"})
    assert server.prompts == [[BOS, 97], [BOS, 5], [BOS, 98]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "neither text_content nor token_content"),
        ({"text_content": {}}, "empty"),
        ({"token_content": {"token_ids": [1001]}}, "token id 1001"),
        ({"text_content": {"text": "a"}, "max_tokens": 63}, "maximum context length is 64"),
        ({"text_content": {"text": "a"}, "max_tokens": -1}, "max_tokens"),
        ({"text_content": {"text": "a"}, "num_samples": 2**31 - 1}, "completions"),
        ({"text_content": {"text": "a"}, "lora_adapter_id": "x"}, "lora_adapter_id"),
        (A | {"num_samples": -1}, "num_samples"),
        (A | {"temperature": float("nan")}, "temperature: Input should be a finite number"),
        (A | {"structured_outputs": {"json": "{"}}, "structured_outputs.json: is not valid JSON"),
    ],
)
def test_bad_input_is_an_invalid_argument(server, fields, cause):
    with pytest.raises(grpc.RpcError) as raised:
        decode(server, **fields)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 1.5},
        {"repetition_penalty": 0},  # Zero is a value, and not the lack of one.
        {"logit_bias": {5: 101}},
        {"logit_bias": {1001: 1}},
        {"logprobs": 21},
        {"stop": ["s"] * 65},
        {"min_tokens": 3, "max_tokens": 2},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
    ],
)
def test_a_bad_setting_gets_the_message_that_http_gives(server, fields):
    with pytest.raises(grpc.RpcError) as raised:
        decode(server, **A, **fields)
    status, reply = server.post("/v1/completions", prompt="a", **fields)
    assert (status, raised.value.code()) == (400, grpc.StatusCode.INVALID_ARGUMENT)
    assert raised.value.details() == reply["error"]["message"]


def test_settings_reach_the_sampler_and_none_means_greedy(server):
    settings = {
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "seed": 0,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "repetition_penalty": 1.1,
        "logprobs": 0,
    }
    decode(server, **A, **settings, logit_bias={7: -1.5}, max_tokens=1)
    first = last_sampling(server)
    assert dataclasses.replace(first, seed=0) == Sampling(**settings, logit_bias=((7, -1.5),))
    decode(server, **A, seed=0, max_tokens=1)
    assert last_sampling(server).seed == first.seed
    decode(server, **A, max_tokens=1)
    assert dataclasses.replace(last_sampling(server), seed=0) == Sampling()


@pytest.mark.parametrize(
    ("fields", "text", "count", "reason"),
    [
        ({}, "abc", 4, STOP),
        ({"max_tokens": 2}, "ab", 2, LENGTH),
        ({"stop": ["z", "bc"]}, "a", 3, STOP),
        ({"stop": ["a"], "min_tokens": 1}, "abc", 4, STOP),
        ({"stop_token_ids": [ord("b")]}, "a", 2, STOP),
        ({"ignore_eos": True, "max_tokens": 5}, "abcx", 5, LENGTH),
    ],
)
def test_what_ends_a_sample(server, fields, text, count, reason):
    server.script(*b"abc", EOS)
    assert decode(server, **A, **fields) == [(text, [*b"abc", EOS, *b"x"][:count])]
    assert merged(server, **A, **fields).finish_reason == reason


def test_each_sample_finishes_once_and_usage_comes_with_the_last(server):
    # More samples than slots, so that they end in different steps.
    request = pb.DecodeRequest(token_content={"token_ids": [5] * 9}, num_samples=5, max_tokens=3)
    for cached in (0, 8):
        *earlier, last = replies = list(server.stub.Decode(request))
        assert last.usage == pb.Usage(prompt_tokens=10, cached_tokens=cached, completion_tokens=15)
        assert not any(reply.HasField("usage") for reply in earlier)
        for parts in zip(*(reply.stream_content.samples for reply in replies), strict=True):
            assert [part.finish_reason for part in parts if part.finish_reason] == [LENGTH]


def test_logprobs_of_the_answer_and_of_the_prompt(server):
    def values(entries):
        return {entry.token_id: round(entry.logprob, 4) for entry in entries}

    def expected(context, tokens):
        return {x: hashed_logprob([*context, *tokens[:at]], x) for at, x in enumerate(tokens)}

    server.script(*b"cd")
    asked = {"text_content": {"text": "ab"}, "max_tokens": 2}
    assert not merged(server, **asked).logprobs
    sample = merged(server, **asked, logprobs=2)
    assert values(sample.logprobs) == expected([BOS, *b"ab"], b"cd")
    assert values(sample.logprobs[1].top) == {65: 0, 66: -0.5} and not sample.prompt_logprobs
    scored = merged(server, **asked, score_prompt=True).prompt_logprobs
    assert values(scored) == expected([BOS], b"ab")


@pytest.mark.parametrize(
    ("form", "answers"),
    [
        ({"json": json.dumps({"const": [1]})}, ["[1]"]),
        ({"regex": "[pq]r"}, ["pr", "qr"]),
        ({"choice": ["yes", "no"]}, ["yes", "no"]),
    ],
)
def test_structured_outputs_hold_the_answer(server, form, answers):
    [(text, _)] = decode(server, **A, structured_outputs=form)
    assert "".join(text.split()) in answers


def test_the_generated_code_is_that_of_the_proto_file(tmp_path):
    protos, name = Path(pb.__file__).parents[1], "slipstream_protos/jetstream"
    command = [
        "-m",
        "grpc_tools.protoc",
        f"-I{protos}",
        f"--python_out={tmp_path}",
        f"{name}.proto",
    ]
    subprocess.run([sys.executable, *command], check=True)
    assert (tmp_path / f"{name}_pb2.py").read_text() == Path(pb.__file__).read_text()
