"""--api-key, with real clients."""

import grpc
import openai
import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support.live import wait_until

KEY = "s3cret"
ASKED = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=2)


@pytest.fixture
def server(start):
    return start(api_key=KEY)


def test_http_needs_the_key_except_for_health_and_metrics(server):
    for path, body in [("/v1/models", None), ("/v1/completions", {"prompt": "a"}), ("/x", None)]:
        status, text = server.fetch(path, body)
        assert status == 401 and "Authorization: Bearer" in text
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        server.openai.with_options(api_key=KEY[:-1]).models.list()
    assert server.fetch("/health")[0] == 200 and server.metric("steps_total") == 0
    client = server.openai.with_options(api_key=KEY)
    assert client.completions.create(model="", prompt="a", max_tokens=2).choices[0].text == "xx"
    assert KEY not in client.models.list().to_json() + server.fetch("/metrics")[1]


@pytest.mark.parametrize(
    "metadata", [[], [("authorization", "Bearer no")], [("authorization", KEY)]]
)
def test_grpc_needs_the_key_except_for_health(server, metadata):
    with pytest.raises(grpc.RpcError) as raised:
        list(server.stub.Decode(ASKED, metadata=metadata))
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert server.stub.HealthCheck(pb.HealthCheckRequest()).is_live
    assert list(server.stub.Decode(ASKED, metadata=[("authorization", f"bearer {KEY}")]))


def test_a_hang_up_is_still_noticed(server):
    server.executor.unblocked.clear()
    client = server.openai.with_options(api_key=KEY)
    client.completions.create(model="", prompt="a", stream=True).close()
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)
