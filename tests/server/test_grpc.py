import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support.tiny_model import BOS, EOS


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
    assert list(call(text)) == [b"\x1a\x08\x0a\x06\x0a\x01k\x12\x01k"]
    ids_with_bos = b"\x20\x01" + b"\x32\x04\x0a\x02\x05\x06" + b"\x50\x01"
    assert list(call(ids_with_bos)) == [b"\x1a\x05\x0a\x03\x12\x01k"]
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
    ],
)
def test_bad_input_is_an_invalid_argument(server, fields, cause):
    with pytest.raises(grpc.RpcError) as raised:
        decode(server, **fields)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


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
