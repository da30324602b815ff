"""Real processes that die, hang and freeze."""

import functools
import http.client
import json
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.replicas import Assignment, replica_specs
from slipstream_server.processes import supervisor
from tests.support import faulty, live
from tests.support.live import children, wait_until


def serving(replicas, *flags):
    return live.mock_server(
        replicas, 0.01, "--heartbeat-timeout", 3, *flags, module=faulty.__name__
    )


def events_of(response):
    *events, done, _ = response.read().decode().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def ids(text):
    return list(map(int, text.split()))


def streamed_ids(response):
    return ids("".join(event["choices"][0]["text"] for event in events_of(response)))


def answers(server):
    try:
        return server.post("/v1/completions", prompt=[1], max_tokens=1)[0] == 200
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "logged"),
    [("kill", "was killed"), ("suspend", "no sign of")],
)
def test_what_a_lost_replica_had_not_sent_moves_and_the_rest_gets_an_error(
    harm, logged, tmp_path, monkeypatch
):
    monkeypatch.setenv(faulty.SLOW_FILE, str(slow := tmp_path / "slow"))
    slow.touch()
    with serving(2, "--slots", 2) as server:
        victim = children(server, "replica")[0]
        # The replicas take turns, so each gets one of every pair.
        begun = [server.send(prompt=[1], max_tokens=300, stream=True).getresponse() for _ in "ab"]
        wait_until(lambda: all(server.by_replica("generated_tokens_total", 2)))
        whole = [server.send(prompt=[1, 1], max_tokens=300) for _ in "ab"]
        wait_until(lambda: server.by_replica("requests_running", 2) == [2, 2])
        queued = [server.send(prompt=[1] * 3, max_tokens=9, stream=True) for _ in "ab"]
        wait_until(lambda: server.by_replica("requests_waiting", 2) == [1, 1])
        getattr(victim, harm)()
        slow.unlink()

        lost, spared = (events_of(response)[-1] for response in begun)
        assert "replica 0 has stopped serving" in lost["error"]["message"]
        assert spared["choices"][0]["finish_reason"] == "length"
        for reply in (json.load(connection.getresponse()) for connection in whole):
            assert ids(reply["choices"][0]["text"]) == list(range(1, 301))
            assert reply["usage"]["completion_tokens"] == 300
        for connection in queued:
            assert streamed_ids(connection.getresponse()) == list(range(2, 11))
        assert server.metric("requests_moved_total") == 2
        assert server.metric("requests_total") == 6

        wait_until(lambda: server.by_replica("replica_restarts_total", 2) == [1, 0])
        assert server.post("/v1/completions", prompt=[[1], [2]], max_tokens=2)[0] == 200
        wait_until(lambda: server.by_replica("generated_tokens_total", 2)[0] == 2)
        assert re.search(f"Replica 0 .*{logged}.* restarts in 0.5 s", server.log())
        assert not victim.is_running() and server.is_empty()


@pytest.mark.parametrize(
    ("token", "cause"), [(faulty.RAISES, "the chip halted"), (faulty.HANGS, "not finished in 2")]
)
def test_a_broken_step_fails_its_waiters_and_readiness_until_the_restart(
    token, cause, tmp_path, monkeypatch
):
    monkeypatch.setenv(faulty.BROKEN_FILE, str(broken := tmp_path / "broken"))
    with serving(1, "--step-timeout", 2, "--max-restarts", 20) as server:
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        broken.touch()
        call = server.stub.Decode(pb.DecodeRequest(token_content={"token_ids": [1]}))
        next(call)
        status, reply = server.post("/v1/completions", prompt=[token])
        assert status == 503 and cause in reply["error"]["message"]
        with pytest.raises(grpc.RpcError, match=cause):
            list(call)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert [server.fetch(x)[0] for x in ("/livez", "/readyz", "/health")] == [200, 503, 503]
        refused = server.send(prompt=[1]).getresponse()
        assert refused.status == 503 and refused.getheader("Retry-After")
        broken.unlink()
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert answers(server) and server.fetch("/readyz")[0] == 200


@pytest.mark.slow
def test_a_request_that_brings_replicas_down_is_moved_only_once():
    with serving(3) as server:
        status, reply = server.post("/v1/completions", prompt=[faulty.CRASHES])
        assert status == 503 and "has died" in reply["error"]["message"] and answers(server)
        wait_until(lambda: server.metric("replica_up") == 3)
        assert server.metric("replica_restarts_total") == 2

        beside = server.send(prompt=[1], max_tokens=50, stream=True).getresponse()
        status, reply = server.post("/v1/completions", prompt=[[faulty.NOT_FINITE], [1], [2]])
        assert status == 500 and "not finite" in reply["error"]["message"]
        assert streamed_ids(beside) == list(range(50))
        assert server.metric("replica_restarts_total") == 2


@pytest.mark.slow
def test_a_crash_loop_backs_off_and_then_ends_the_server_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv(faulty.BROKEN_FILE, str(broken := tmp_path / "broken"))
    with serving(2, "--max-restarts", 2) as server:
        broken.touch()
        streams = [server.send(prompt=[1], max_tokens=500, stream=True).getresponse() for _ in "ab"]
        family = children(server, "")
        wait_until(lambda: all(server.by_replica("generated_tokens_total", 2)))
        children(server, "replica")[0].kill()
        assert streamed_ids(streams[1]) == list(range(500))
        assert server.process.wait(60) == 1 and live.are_gone(family)
        assert re.findall(r"restarts in (\S+) s", server.log()) == ["0.5", "1"]
        assert "replica 0 failed: the chip has gone (failure 3" in server.log().splitlines()[-1]


def test_a_restart_that_hangs_counts_as_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv(faulty.STUCK_FILE, str(stuck := tmp_path / "stuck"))
    monkeypatch.setattr(supervisor, "_SLOW_RESTART", 0.5)
    opener = Assignment(
        open_executor=functools.partial(faulty.FaultyExecutor, 0, 1),
        environment={"PYTHONPATH": live.ROOT},
    )
    with supervisor.Supervisor(ServerOptions(max_restarts=1, heartbeat_timeout=2)) as watch:
        child = watch.add(*replica_specs(watch, [opener], ModelIdentity(), {}))
        watch.await_ready([child])
        stuck.touch()
        child.process.kill()
        assert "did not come back" in wait_until(lambda: watch.poll() or watch.failure)


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "count"), [("kill", 1), ("suspend", 2)])
def test_a_lost_front_end_is_replaced_and_its_requests_are_freed(harm, count):
    with serving(1, "--api-server-count", count, "--slots", 32, "--context", 10**5) as server:
        asked = {"prompt": [1], "max_tokens": 90_000, "stream": True}
        streams = [server.send(**asked).getresponse() for _ in range(24)]
        replicas, front_ends = children(server, "replica"), children(server, "api")
        for front_end in front_ends:
            getattr(front_end, harm)()
        for stream in streams:
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                stream.read()
        wait_until(lambda: server.log().count("is serving again") == count)
        wait_until(server.is_empty)
        assert server.metric("front_end_restarts_total") == count
        assert answers(server) and children(server, "replica") == replicas
        asked = pb.DecodeRequest(token_content={"token_ids": [1]}, max_tokens=1)
        assert list(server.stub.Decode(asked, wait_for_ready=True, timeout=60))
        server.process.terminate()
        assert server.process.wait(30) == 0
