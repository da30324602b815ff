"""Adapters over real sockets. The executor answers with the rank of the adapter that it used."""

import contextlib
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import openai
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from slipstream_protos import jetstream_pb2, multi_lora_pb2, multi_lora_pb2_grpc
from slipstream_server.cli.chat.command import chat
from slipstream_server.config.lora_flags import LoraModule
from tests.support import live
from tests.support.adapters import write_adapter
from tests.support.live import wait_until
from tests.support.lora import KEY, RankExecutor

BASE, LOAD, UNLOAD = "org/tiny", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HI = [{"role": "user", "content": "Hi"}]
WITH_KEY = [("authorization", f"Bearer {KEY}")]


@pytest.fixture
def serve(tiny_folder, adapters, tmp_path):
    """Clients may load from `adapters`, and from the folder `open` in `tmp_path`."""
    (tmp_path / "open").mkdir()
    usual = {
        "api_key": KEY,
        "lora_modules": (LoraModule("one", f"{adapters}/1"), LoraModule("a/2", f"{adapters}/2")),
        "allowed_lora_paths": (str(adapters), str(tmp_path / "open")),
    }
    with contextlib.ExitStack() as stack:
        yield lambda folder=tiny_folder, slots=2, **options: stack.enter_context(
            live.in_thread(folder, RankExecutor(slots, 0.002), **usual | options)
        )


def complete(server, model, max_tokens=2, **settings):
    return server.openai.completions.create(
        model=model, prompt="a long prompt", max_tokens=max_tokens, **settings
    )


def rank_of(server, model):
    (digit,) = set(complete(server, model).choices[0].text)
    return int(digit)


def post(server, path, **body):
    with contextlib.closing(server.send(path, WITH_KEY, **body)) as connection:
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def load(server, name, path, **more):
    return post(server, LOAD, lora_name=name, lora_path=str(path), **more)


def names(server):
    return [model.id for model in server.openai.models.list()]


def gauge(server, name):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    (sample,) = (x for family in families if family.name == name for x in family.samples)
    return sample


def infos(server):
    stub = multi_lora_pb2_grpc.v1Stub(server.channel)
    reply = stub.models(multi_lora_pb2.ListAdaptersRequest(), metadata=WITH_KEY)
    assert reply.success
    return {each.adapter_id: each for each in reply.adapter_infos}


def decode(server, adapter):
    request = jetstream_pb2.DecodeRequest(
        text_content={"text": "a"}, max_tokens=2, lora_adapter_id=adapter
    )
    replies = server.stub.Decode(request, metadata=WITH_KEY)
    return "".join(reply.stream_content.samples[0].text for reply in replies)


def test_the_model_picks_the_adapter_on_every_route_and_the_reply_names_it(serve):
    server = serve()
    client = server.openai
    for model, text in [("one", "11"), ("a/2", "22"), (BASE, "00")]:
        reply = complete(server, model)
        assert (reply.model, reply.choices[0].text) == (model, text)
        chunks = list(
            client.chat.completions.create(model=model, messages=HI, max_tokens=2, stream=True)
        )
        assert {chunk.model for chunk in chunks} == {model}
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        response = client.responses.create(model=model, input="Hi", max_output_tokens=2)
        assert (response.model, response.output_text) == (model, text)
        assert decode(server, model) == text
        assert post(server, "/tokenize", model=model, prompt="a")[0] == 200
        assert client.models.retrieve(model).id == model
    assert decode(server, "") == "00"
    listed = [(x.id, x.root, getattr(x, "parent", None)) for x in client.models.list()]
    assert listed == [(BASE, BASE, None), ("a/2", "a/2", BASE), ("one", "one", BASE)]
    with pytest.raises(openai.NotFoundError, match=r"'two' is not served here.*adapters a/2, one"):
        complete(server, "two")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("two")
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*'two' is not served here"):
        decode(server, "two")
    words = ["--url", server.url, "--api-key", KEY, "--max-tokens", "2", "Hi", "--model"]
    assert CliRunner().invoke(chat, [*words, "one"]).stdout == "11\n"
    assert f"it has {BASE}, a/2, one" in CliRunner().invoke(chat, [*words, "two"]).stderr


def test_loads_and_unloads_have_vllms_statuses_and_a_failure_changes_nothing(serve, adapters):
    server = serve(max_lora_modules=3)
    assert server.post(LOAD, lora_name="new", lora_path=f"{adapters}/3")[0] == 401
    assert server.post(UNLOAD, lora_name="one")[0] == 401
    for name, folder, more, status, cause in [
        ("one", 3, {}, 400, "has already been loaded"),
        ("one", 9, {"load_inplace": True}, 400, "its rank is 9, and --max-lora-rank is 8"),
        ("new", "absent", {}, 404, "there is no adapter_config.json in"),
        ("new", "3\0", {}, 400, "printable characters"),
        ("new", "3" * 300, {}, 404, "there is no adapter_config.json in"),
        (BASE, 3, {"load_inplace": True}, 400, "the base model's name"),
        *((x, 3, {}, 400, "name must have") for x in ("", "a,b", "a\nb", "/a", "é", "a" * 201)),
    ]:
        found, text = load(server, name, f"{adapters}/{folder}", **more)
        assert found == status and cause in text, text
        assert status == 404 or str(adapters) not in text
    assert post(server, UNLOAD, lora_name="new")[0] == 404
    assert post(server, UNLOAD, lora_name=BASE)[0] == post(server, LOAD, lora_name="a")[0] == 400
    assert names(server) == [BASE, "a/2", "one"] and rank_of(server, "one") == 1

    with ThreadPoolExecutor(4) as pool:
        ranks = [1, 2, 3, 3]
        statuses = list(pool.map(lambda x: load(server, "new", f"{adapters}/{x}")[0], ranks))
    assert sorted(statuses) == [200, 400, 400, 400]
    assert rank_of(server, "new") == ranks[statuses.index(200)]
    assert "--max-lora-modules" in load(server, "fourth", adapters / "3")[1]
    assert post(server, UNLOAD, lora_name="new", lora_int_id=3)[0] == 200
    assert post(server, "/v1/completions", model="new", prompt="a")[0] == 404

    document = server.openai.get(f"{server.url}/openapi.json", cast_to=object)
    for path in (LOAD, UNLOAD):
        content = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        (example,) = content["examples"].values()
        jsonschema.validate(example["value"], document | content["schema"])


def test_only_the_allowed_places_are_read_and_nothing_shows_of_the_others(
    serve, adapters, tmp_path
):
    server, inside = serve(), tmp_path / "open"
    outside = shutil.copytree(adapters / "3", tmp_path / "open-not")
    (inside / "link").symlink_to(outside)
    (inside / "dangling").symlink_to(tmp_path / "absent")
    paths = [outside, tmp_path / "absent", inside / "link", inside / "dangling"]
    ((status, text),) = {load(server, "new", x) for x in (*paths, f"{inside}/../open-not")}
    assert status == 400 and "outside the places that --allowed-lora-paths lists" in text
    for file in outside.iterdir():
        mixed = shutil.copytree(outside, inside / file.name)
        (mixed / file.name).unlink()
        (mixed / file.name).symlink_to(file)
        assert f"{file.name} in lora_path is a link" in load(server, "new", mixed)[1]
    pickled = shutil.copytree(outside, inside / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    assert "is never read" in load(server, "new", pickled)[1]
    (inside / "latest").symlink_to(adapters / "3")
    assert load(server, "new", inside / "latest")[0] == 200 and rank_of(server, "new") == 3


def test_a_replacement_shares_no_cached_keys_and_spares_requests_that_came_first(
    serve, tiny_folder, tmp_path
):
    server, folder = serve(slots=1, max_cpu_loras=4), tmp_path / "open" / "tuned"
    assert load(server, "tuned", write_adapter(folder, tiny_folder, rank=4))[0] == 200
    wait_until(lambda: infos(server)["tuned"].status == "loaded_cpu")
    assert rank_of(server, "tuned") == 4
    assert complete(server, "tuned").usage.prompt_tokens_details.cached_tokens > 0
    old = server.service.adapters.by_name["tuned"].digest
    assert old in server.service.adapters.digests_on("host")

    # One request holds the only slot, and one for the old files waits behind it.
    body = {"prompt": "a", "max_tokens": 2000, "stream": True}
    running = server.send("/v1/completions", WITH_KEY, model="one", **body)
    assert b'"1' in running.getresponse().readline()
    waiting = server.send("/v1/completions", WITH_KEY, model="tuned", prompt="a", max_tokens=2)
    wait_until(lambda: gauge(server, "vllm:lora_requests_info").labels["waiting_lora_adapters"])
    server.executor.unblocked.clear()
    assert gauge(server, "vllm:lora_requests_info").labels == {
        "max_lora": "1",
        "running_lora_adapters": "one",
        "waiting_lora_adapters": "tuned",
    }
    assert infos(server)["tuned"].status == "loading"
    write_adapter(folder, tiny_folder, rank=5)
    assert load(server, "tuned", folder, load_inplace=True)[0] == 200
    server.executor.unblocked.set()
    wait_until(lambda: infos(server)["tuned"].size_cpu)
    running.close()
    assert json.load(waiting.getresponse())["choices"][0]["text"] == "44"

    reply = complete(server, "tuned")
    assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == ("55", 0)
    wait_until(lambda: old not in server.service.adapters.digests_on("host"))


def test_files_that_changed_since_the_load_fail_only_their_own_requests(
    serve, tiny_folder, tmp_path
):
    server, folder = serve(max_cpu_loras=2), tmp_path / "open" / "tuned"
    assert load(server, "tuned", write_adapter(folder, tiny_folder, rank=4))[0] == 200
    write_adapter(folder, tiny_folder, rank=5)  # The host's memory had no room for it.
    status, text = post(server, "/v1/completions", model="tuned", prompt="a")
    assert status == 500 and "adapter 'tuned': its files have changed" in text
    assert str(tmp_path) not in text and rank_of(server, "one") == 1


def test_the_adapter_that_is_used_most_stays_in_host_memory(serve, tiny_folder, tmp_path):
    server = serve(max_cpu_loras=3)
    for rank in (4, 5, 6):
        folder = write_adapter(tmp_path / "open" / str(rank), tiny_folder, rank=rank)
        assert load(server, str(rank), folder)[0] == 200
        assert (rank_of(server, "one"), rank_of(server, str(rank))) == (1, rank)
    assert [name for name, x in infos(server).items() if x.size_cpu] == ["5", "6", "one"]


def test_a_replacement_takes_the_old_ones_room_in_host_memory(serve, tiny_folder, tmp_path):
    server, folder = serve(max_cpu_loras=2), tmp_path / "open" / "next"
    write_adapter(folder, tiny_folder, rank=4)
    assert load(server, "one", folder, load_inplace=True)[0] == 200
    wait_until(lambda: {x.status for x in infos(server).values()} == {"loaded_cpu"})
    shutil.rmtree(folder)  # A trainer keeps only its last few checkpoints.
    assert rank_of(server, "one") == 4


def test_the_last_use_outlasts_a_repeated_load_and_is_now_for_a_running_adapter(serve, adapters):
    server = serve()
    assert rank_of(server, "one") == 1
    wait_until(lambda: not gauge(server, "vllm:lora_requests_info").labels["running_lora_adapters"])
    assert load(server, "one", adapters / "1", load_inplace=True)[0] == 200
    assert infos(server)["one"].last_accessed

    body = {"model": "one", "prompt": "a", "max_tokens": 2000, "stream": True}
    with contextlib.closing(server.send("/v1/completions", WITH_KEY, **body)) as running:
        assert b'"1' in running.getresponse().readline()
        server.service.adapters.last_used["one"] -= 3600  # As if it had run for an hour.
        assert infos(server)["one"].last_accessed > time.time() - 256


def test_the_bytes_on_the_wire_are_jetstreams(serve, adapters):
    """Written out from its field numbers, so that our own .proto is not the judge."""
    server = serve(lora_modules=())

    def call(method, request):
        return server.channel.unary_unary(f"/v1/{method}")(request, metadata=WITH_KEY)

    name, success, path = b"\x0a\x01n", b"\x08\x01", bytes(adapters / "3")
    length = bytes([len(path) % 128 + 128, len(path) // 128])
    assert call("load_lora_adapter", name + b"\x12" + length + path) == success
    wait_until(lambda: b"loaded_cpu" in call("models", b""))
    size = b"\xe0\xc3\x01"  # 25,056 bytes, as a varint.
    info = name + b"\x10\x01\x20" + size + b"\x32\x0aloaded_cpu"
    assert call("models", b"") == success + b"\x1a%c" % len(info) + info
    decode = server.channel.unary_stream("/jetstream_proto.Orchestrator/Decode")
    (reply,) = decode(b"\x20\x01\x2a\x03\x0a\x01a" + b"\x4a\x01n", metadata=WITH_KEY)
    assert b"\x0a\x013\x12\x013" in reply
    wait_until(lambda: b"loaded_hbm" in call("models", b""))
    on_device = rb"\x18%b\x20%b\x2d....\x32\x0aloaded_hbm" % (size, size)
    assert re.search(on_device, call("models", b""), re.DOTALL)
    assert call("unload_lora_adapter", name) == success
    assert call("unload_lora_adapter", name).startswith(b"\x12")


def test_jetstreams_service_and_gauges(serve, adapters):
    server, began = serve(), time.time()
    stub = multi_lora_pb2_grpc.v1Stub(server.channel)

    def grpc_load(name, folder, metadata=WITH_KEY):
        request = multi_lora_pb2.LoadAdapterRequest(adapter_id=name, adapter_path=str(folder))
        return stub.load_lora_adapter(request, metadata=metadata)

    def grpc_unload(name):
        request = multi_lora_pb2.UnloadAdapterRequest(adapter_id=name)
        return stub.unload_lora_adapter(request, metadata=WITH_KEY)

    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        grpc_load("twin", adapters / "1", metadata=())
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        stub.models(multi_lora_pb2.ListAdaptersRequest())
    assert grpc_load("twin", adapters / "1").success and grpc_load("twin", adapters / "1").success
    assert "has already been loaded" in grpc_load("twin", adapters / "3").error_message
    assert "adapter_path is outside" in grpc_load("new", adapters.parent).error_message
    assert decode(server, "twin") == "11"
    wait_until(lambda: infos(server)["a/2"].status == "loaded_cpu")
    twin, other = infos(server)["twin"], infos(server)["a/2"]
    size = 4 * 2 * (7 * 72 + 2 * 96 + 2 * 24 + 3 * 100)  # Of rank 1, in float32, in two layers.
    assert (twin.status, twin.loading_cost, twin.size_hbm) == ("loaded_hbm", 0, size)
    assert (other.loading_cost, other.size_hbm, other.size_cpu) == (1, 0, 2 * size)
    assert twin.last_accessed > began - 256 and not other.last_accessed  # A float32 is coarse.
    assert gauge(server, "lora_request_info").labels["running_lora_adapters"] == "one,twin"
    assert gauge(server, "vllm:lora_requests_info").value > began

    # Another name has the same files, so they stay in host memory.
    assert grpc_unload("twin").success and "no adapter named" in grpc_unload("twin").error_message
    assert decode(server, "a/2") == "22" and infos(server)["one"].size_cpu == size


def test_a_model_that_has_an_adapter_beside_it_answers_with_that(serve, tiny_folder, tmp_path):
    both = write_adapter(shutil.copytree(tiny_folder, tmp_path / "both"), tiny_folder, rank=6)
    server = serve(both)
    assert [rank_of(server, model) for model in (BASE, "", "one")] == [6, 6, 1]
    assert decode(server, "") == "66" and names(server) == [BASE, "a/2", "one"]
    assert server.openai.models.retrieve(BASE).slipstream["lora"] == {"slots": 2, "rank": 8}
    assert post(server, UNLOAD, lora_name=BASE)[0] == 400


def test_what_is_off_says_how_to_turn_it_on(serve, server, adapters):
    for each in (serve(allowed_lora_paths=()), server):
        status, text = load(each, "new", adapters / "3")
        assert status == 404 and "--allowed-lora-paths" in text
        stub = multi_lora_pb2_grpc.v1Stub(each.channel)
        request = multi_lora_pb2.UnloadAdapterRequest(adapter_id="one")
        reply = stub.unload_lora_adapter(request, metadata=WITH_KEY)
        assert not reply.success and "--allowed-lora-paths" in reply.error_message
    assert "--enable-lora" in stub.models(multi_lora_pb2.ListAdaptersRequest()).error_message
    with pytest.raises(grpc.RpcError, match="--enable-lora"):
        decode(server, "one")
    assert "max_lora" not in server.fetch("/metrics")[1]
