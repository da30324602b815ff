"""What gRPC itself defines: health checking, reflection, deadlines and cancellation."""

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from slipstream_protos import jetstream_pb2 as pb
from tests.support.live import wait_until

ORCHESTRATOR = "jetstream_proto.Orchestrator"
KEY = [("authorization", "Bearer k")]
ONE_SLOT = {"max_model_len": 4000, "page_count": 2000, "max_sequences": 1}
ENDLESS = pb.DecodeRequest(text_content={"text": "a"})


def status(response):
    return HealthCheckResponse.ServingStatus.Name(response.status)


@pytest.mark.parametrize("end", ["shutdown", "failure"])
def test_health_needs_no_key_and_follows_the_server(start, end):
    server = start(api_key="k", drain_seconds=60)
    health = HealthStub(server.channel)
    requests = [HealthCheckRequest(service=name) for name in ("", ORCHESTRATOR)]
    watches = [health.Watch(request, timeout=30) for request in requests]
    assert {status(x) for x in (*map(health.Check, requests), *map(next, watches))} == {"SERVING"}

    if end == "failure":
        server.executor.next_token = lambda _: 1 // 0
        running = server.stub.Decode(ENDLESS, metadata=KEY)
    else:
        server.executor.unblocked.clear()
        running = server.stub.Decode(ENDLESS, metadata=KEY)
        wait_until(lambda: server.executor.blocked)
        server.begin_shutdown()
    for request, watch in zip(requests, watches, strict=True):
        assert status(next(watch)) == "NOT_SERVING"
        assert status(health.Check(request)) == "NOT_SERVING"
        assert status(next(health.Watch(request, timeout=30))) == "NOT_SERVING"
        assert end == "failure" or not list(watch)  # A replica may come back.
    assert status(health.List(HealthListRequest()).statuses[ORCHESTRATOR]) == "NOT_SERVING"
    running.cancel()


def test_the_health_of_an_unknown_service(server):
    health, request = HealthStub(server.channel), HealthCheckRequest(service="other")
    with pytest.raises(grpc.RpcError) as raised:
        health.Check(request)
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
    assert status(next(health.Watch(request, timeout=30))) == "SERVICE_UNKNOWN"


def test_reflection_describes_every_service_but_not_without_the_key(start):
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(start(api_key="k").channel).get_services()
    database = ProtoReflectionDescriptorDatabase(start().channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert services["grpc.health.v1.Health"].methods_by_name["Watch"].server_streaming
    fields = services[ORCHESTRATOR].methods_by_name["Decode"].input_type.fields_by_name
    assert (fields["max_tokens"].number, fields["temperature"].number) == (4, 100)


def test_reflection_finds_a_method_as_grpcurl_asks_for_it(server):
    def find(method):  # Afresh, or the client would answer from what it has fetched.
        database = ProtoReflectionDescriptorDatabase(server.channel)
        return database.FindFileContainingSymbol(f"{ORCHESTRATOR}.{method}")

    assert find("Decode").package == "jetstream_proto"
    with pytest.raises(KeyError):
        find("Other")


@pytest.mark.parametrize("end", ["deadline", "cancel"])
def test_a_call_that_ends_early_gives_up_its_slot_and_its_place_in_the_queue(start, end):
    server = start(shape=ONE_SLOT, api_key="k")
    server.stub.HealthCheck(pb.HealthCheckRequest())  # So that no deadline is spent connecting.
    server.executor.unblocked.clear()
    request = pb.DecodeRequest(text_content={"text": "a"}, num_samples=2)
    call = server.stub.Decode(request, metadata=KEY, timeout=2 if end == "deadline" else None)
    wait_until(lambda: server.executor.blocked)
    steps = len(server.executor.plans)
    if end == "cancel":
        call.cancel()
    assert call.code().name == {"deadline": "DEADLINE_EXCEEDED", "cancel": "CANCELLED"}[end]
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 2)

    following = pb.DecodeRequest(text_content={"text": "b"}, max_tokens=1)
    server.executor.unblocked.set()
    assert list(server.stub.Decode(following, metadata=KEY, timeout=30))
    gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
    wait_until(lambda: not any(map(server.metric, gauges)))
    assert len(server.executor.plans) <= steps + 3  # Two to notice, and one for the next call.
