"""Several real front-end processes on one pair of ports."""

import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from slipstream_bench.load.watch import local_server
from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2, jetstream_pb2_grpc
from slipstream_server.api.ports import hold_ports, reserve_ports
from slipstream_server.config.options import ServerOptions, default_front_ends
from slipstream_server.launch.front_ends import metrics_folder
from tests.support import live
from tests.support.live import children, wait_until


def serving(replicas=2, front_ends=3):
    return live.mock_server(replicas, 0.01, "--api-server-count", front_ends)


def has_client(process, port):
    connections = process.net_connections("tcp")
    return any(x.laddr.port == port and x.status == psutil.CONN_ESTABLISHED for x in connections)


def holders(server, address):
    port = int(address.rpartition(":")[2])
    return sum(has_client(each, port) for each in children(server, "api"))


def stream(server, max_tokens, prompt=(1,)):
    return server.openai.completions.create(
        model="", prompt=list(prompt), max_tokens=max_tokens, stream=True
    )


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def test_each_answer_reaches_its_own_client_and_any_scrape_counts_them_all(server):
    def over_http(length):
        text = "".join(x.choices[0].text for x in stream(server, 20, [1] * length))
        return list(map(int, text.split()))

    def over_grpc(length):
        # Or all channels would share one connection.
        channel = grpc.insecure_channel(
            server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]
        )
        channels.append(channel)
        request = jetstream_pb2.DecodeRequest(
            token_content={"token_ids": [1] * length}, max_tokens=20, has_bos=True
        )
        replies = jetstream_pb2_grpc.OrchestratorStub(channel).Decode(request)
        return [token for x in replies for token in x.stream_content.samples[0].token_ids]

    before, channels, lengths = server.metric("requests_total"), [], range(1, 25)
    with ThreadPoolExecutor(48) as pool:
        answers = [pool.map(ask, lengths) for ask in (over_http, over_grpc)]
        for found in answers:  # This executor answers with each token's position.
            assert list(found) == [list(range(n - 1, n + 19)) for n in lengths]
    assert holders(server, server.grpc_address) > 1
    for channel in channels:
        channel.close()
    for _ in range(10):  # Each scrape is a new connection.
        assert server.metric("requests_total") == before + 48
    assert server.metric("output_length_tokens_sum") == 48 * 20
    assert server.metric("kv_cache_info") == 1
    assert 'vllm:request_success_total{finished_reason="length"' in server.fetch("/metrics")[1]
    assert min(server.by_replica("generated_tokens_total", 2)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("count", ["1", "2"])
@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_second_server_cannot_join_the_shared_ports(server, flag, count):
    port = (server.address if flag == "--port" else server.grpc_address).rpartition(":")[2]
    free = ["--port", "0", "--grpc-port", "0"]
    second = live.command("serve", "llama-3-8b", *free, flag, port, "--api-server-count", count)
    assert second.returncode == 1
    assert f"port {port} is in use; choose another with {flag}" in second.stderr


def test_a_server_that_loaded_at_the_same_time_cannot_join_before_the_front_ends_listen():
    first = reserve_ports(ServerOptions(port=0, grpc_port=0))
    options = ServerOptions(port=first.http.getsockname()[1], grpc_port=first.grpc.getsockname()[1])
    second = reserve_ports(options)
    with (
        hold_ports(first, options, shared=True),
        second.grpc,
        pytest.raises(SetupError, match="in use"),
    ):
        hold_ports(second, options, shared=True).__enter__()


def test_a_chat_finds_its_replica_through_any_front_end(server):
    for chat in range(12):  # Each request is a new connection.
        for length, cached in ((300, 0), (400, 256)):
            reply = server.post("/v1/completions", prompt=[100 + chat] * length, max_tokens=2)[1]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_the_benchmark_finds_the_whole_server_from_its_port(server):
    assert local_server(server.url) == server.process.pid


@pytest.mark.slow
def test_a_frozen_front_end_holds_up_neither_the_steps_nor_the_shutdown():
    with live.mock_server(1, 0.001, "--api-server-count", 2) as server:
        running = stream(server, 2000)
        port = int(server.address.rpartition(":")[2])
        (idle,) = (x for x in children(server, "api") if not has_client(x, port))
        idle.suspend()
        assert list(running)[-1].choices[0].finish_reason == "length"
        server.process.terminate()
        wait_until(lambda: len(children(server, "api")) == 1)
        server.process.terminate()
        assert server.process.wait(60) == 1
        assert "did not finish its shutdown" in server.log() and not idle.is_running()


@pytest.mark.slow
def test_one_signal_drains_every_front_end_even_if_it_reaches_them_all():
    with serving() as server:
        streams = [stream(server, 150) for _ in range(20)]
        assert holders(server, server.address) > 1
        family = psutil.Process(server.process.pid).children()
        for process in (server.process, *family):
            process.send_signal(signal.SIGTERM)
        assert {list(each)[-1].choices[0].finish_reason for each in streams} == {"length"}
        assert server.process.wait(30) == 0
        assert not any(process.is_running() for process in family)
        assert server.log().count("Ready in") == server.log().count("Model:") == 1


def test_front_ends_die_with_the_supervisor():
    with serving(1, 2) as server:
        family = psutil.Process(server.process.pid).children()
        assert len(family) == 3
        server.process.kill()
        wait_until(lambda: live.are_gone(family))


def test_the_default_follows_the_chips():
    assert [default_front_ends(chips) for chips in (0, 1, 4, 8)] == [1, 1, 2, 4]


@pytest.mark.slow
def test_a_new_series_needs_no_more_disk_and_counts_across_front_ends():
    with live.mock_server(1, 0, "--api-server-count", 2) as server:
        folder = live.children(server, "api")[0].environ()["PROMETHEUS_MULTIPROC_DIR"]
        files = [path.stat() for path in Path(folder).glob("counter_*")]
        assert len(files) == 2 and all(512 * x.st_blocks >= x.st_size for x in files)
        assert {server.fetch("/nowhere")[0] for _ in range(21)} == {404}
        wait_until(lambda: server.metric("http_requests_total", status="404") == 21)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_folder_for_metrics_that_cannot_be_made_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null")
    with pytest.raises(SetupError, match=r"Not a directory; .* set TMPDIR"), metrics_folder():
        pass
