"""Adapters across real processes: front ends, replicas, the hosts of a slice, and `LLM`."""

import contextlib
import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from slipstream_server import LLM, LoRARequest
from slipstream_server.launch.replicas import Assignment
from slipstream_server.offline import llm as llm_module
from tests.support import live, lora, tiny_model
from tests.support.adapters import write_adapter
from tests.support.bucket import serve_bucket
from tests.support.live import children, wait_until
from tests.support.scoring import score

pytestmark = pytest.mark.slow

WITH_KEY = {"Authorization": f"Bearer {lora.KEY}"}


def post(server, path, **body):
    """Each has a new connection, which the kernel gives to any front end."""
    with contextlib.closing(server.send(path, WITH_KEY, **body)) as connection:
        reply = connection.getresponse()
        return reply.status, reply.read()


def answers(server, model):
    replies = (post(server, "/v1/completions", model=model, prompt="a") for _ in range(16))
    return {json.loads(x)["choices"][0]["text"][0] if ok == 200 else ok for ok, x in replies}


def test_every_front_end_and_replica_knows_an_adapter_even_after_a_restart(tiny_folder, adapters):
    flags = ["--enable-lora", "--lora-modules", f"one={adapters}/1", f"two={adapters}/2"]
    flags += ["--api-server-count", 2, "--allowed-lora-paths", f"gs://{adapters.name}"]
    with (
        serve_bucket(adapters.parent) as environment,
        lora.as_processes(tiny_folder, *flags, env=environment) as server,
    ):

        def load(rank):
            path = f"gs://{adapters.name}/{rank}"
            return post(server, "/v1/load_lora_adapter", lora_name="new", lora_path=path)[0]

        with ThreadPoolExecutor(6) as pool:
            statuses = list(pool.map(load, ranks := "123123"))
        assert sorted(statuses) == [200] + [400] * 5
        rank = ranks[statuses.index(200)]
        assert answers(server, "new") == {rank}
        # They all went to the replica that had it on its device.
        assert sorted(server.by_replica("generated_tokens_total", 2)) == [0, 16 * 16]

        body = {"model": "new", "prompt": "a", "max_tokens": 400}
        moving = server.send("/v1/completions", WITH_KEY, **body)
        wait_until(lambda: server.metric("requests_running"))
        children(server, "replica")[server.by_replica("requests_running", 2).index(1)].kill()
        assert json.load(moving.getresponse())["choices"][0]["text"] == rank * 400
        assert server.metric("requests_moved_total") == 1

        # This change is made while a front end is away.
        children(server, "api")[0].kill()
        wait_until(lambda: server.log().count("was killed") == 2)
        assert post(server, "/v1/unload_lora_adapter", lora_name="one")[0] == 200
        wait_until(lambda: server.log().count("is serving again") == 2)
        assert [answers(server, x) for x in ("one", "two", "new")] == [{404}, {"2"}, {rank}]

        body |= {"max_tokens": 8, "prompt": [[token] for token in range(16)]}
        choices = json.loads(post(server, "/v1/completions", **body)[1])["choices"]
        assert {choice["text"] for choice in choices} == {rank * 8}
        assert all(server.by_replica("generated_tokens_total", 2))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_the_llm_class_takes_an_adapter_for_all_prompts_or_for_each(
    tiny_folder, adapters, tmp_path, monkeypatch
):
    one = Assignment(open_executor=lora.RankExecutor, environment=lora.IMPORTS)
    monkeypatch.setattr(llm_module, "assign_replicas", lambda *_: [one])
    with LLM(tiny_folder, enable_lora=True, lora_modules={"one": adapters / "1"}) as llm:

        def texts(prompts, chosen):
            return [x.text for x in llm.generate(prompts, max_tokens=1, lora_request=chosen)]

        theirs = SimpleNamespace(lora_name="vllm", lora_int_id=1, lora_path=f"{adapters}/3")
        mixed = ["one", None, LoRARequest("two", 1, adapters / "2"), theirs]
        assert texts(["a long prompt"] * 4, mixed) == ["1", "0", "2", "3"]
        assert texts(["a", "b"], "one") == ["1", "1"]
        hi = [{"role": "user", "content": "Hi"}]
        assert llm.chat(hi, max_tokens=1, lora_request=theirs)[0].text == "3"
        for rank in (4, 5):  # As when training goes on, and saves to the same folder.
            tuned = LoRARequest("tuned", 1, write_adapter(tmp_path, tiny_folder, rank=rank))
            assert texts("a long prompt", tuned) == [str(rank)]
        for chosen, kind, cause in [
            ("two", ValueError, "'two' is not served here"),
            (["one", None], ValueError, "2 entries for 1 prompts"),
            (LoRARequest("big", 1, adapters / "9"), ValueError, "big: .*its rank is 9"),
            (adapters / "1", TypeError, "must be a name from lora_modules"),
        ]:
            with pytest.raises(kind, match=cause):
                texts("a", chosen)


def test_a_slice_serves_a_model_with_its_adapter_as_if_it_were_merged(tiny_folder, tmp_path):
    both = write_adapter(shutil.copytree(tiny_folder, tmp_path / "both"), tiny_folder, rank=3)
    weights, factors = tiny_model.tensors(), load_file(both / "adapter_model.safetensors")
    for name in weights:
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if (a := factors.get(f"{module}.lora_A.weight")) is not None:
            weights[name] += 2 * factors[f"{module}.lora_B.weight"] @ a
    ids, port = list(range(20, 36)), live.free_port_pair()

    def host(rank):
        place = ["--nnodes", 2, "--node-rank", rank, "--master-port", port, "--grpc-port", 0]
        small = ["--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 8]
        return [
            sys.executable,
            "-m",
            "slipstream_server",
            *map(str, ["serve", both, *small, *place]),
        ]

    with live.running(host(1)), live.started(host(0)) as server:
        _, reply = server.post("/v1/completions", prompt=ids, max_tokens=0, echo=True, logprobs=0)
        assert "holds a LoRA adapter beside its weights, and answers with it" in server.log()
    merged = score(tiny_model.write(tmp_path / "merged", weights), ids=ids)
    found = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    np.testing.assert_allclose(found, merged[np.arange(15), ids[1:]], atol=1e-3)
